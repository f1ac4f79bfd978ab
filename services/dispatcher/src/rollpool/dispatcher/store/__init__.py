"""The dispatcher's data in Redis. Every change is one atomic script."""
