"""Rollpool: the sampling service for RL post-training of LLMs."""

from pkgutil import extend_path

# In a checkout the package is spread over libs/ and services/.
__path__ = extend_path(__path__, __name__)
