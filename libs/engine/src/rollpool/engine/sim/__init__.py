"""The back end with no model: vLLM's timing and traps, and tokens that prove their weights."""
