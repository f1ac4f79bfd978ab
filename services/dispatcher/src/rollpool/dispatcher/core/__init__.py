"""A pool's reader as a synchronous core: events and the time in, an outbox of decisions out."""
