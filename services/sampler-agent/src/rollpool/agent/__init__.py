"""Runs a node's engines and turns attempts into engine calls."""
