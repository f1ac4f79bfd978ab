"""The `rollpool` command."""
