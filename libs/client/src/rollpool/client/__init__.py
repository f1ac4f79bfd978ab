"""The client. Import its names from `rollpool`."""
