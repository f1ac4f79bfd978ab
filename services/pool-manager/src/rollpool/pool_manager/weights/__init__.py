"""The weights store: checkpoints are checked against their base model and kept by content."""
