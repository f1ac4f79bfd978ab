"""Every decision of the pool-manager, with no I/O: the time and the randomness are passed in.

An event is a function that changes a `State`. After any of them, `reconcile` moves the replicas
toward what is wanted, and `records`, `assignments` and `view` say what to write and to send.
"""
