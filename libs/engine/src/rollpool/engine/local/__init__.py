"""The back end that runs a real model through transformers."""
