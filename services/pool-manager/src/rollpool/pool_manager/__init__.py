"""Owns jobs, revisions, pools, nodes and placement."""
