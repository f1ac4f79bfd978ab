"""What the services and the client share. Internal: not part of the public surface."""
