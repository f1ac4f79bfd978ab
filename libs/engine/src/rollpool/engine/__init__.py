"""A server with vLLM's HTTP protocol, for machines without vLLM: `python -m rollpool.engine`."""
