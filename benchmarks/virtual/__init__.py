"""A sampling step in virtual time: the dispatcher's real core, and the sim engine's."""
