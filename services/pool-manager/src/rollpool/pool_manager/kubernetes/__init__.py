"""Runs replicas as pods. What should run is decided in `core.pods`."""
