"""Accepts requests, keeps them in Redis, and sends their sequences to replicas."""
