"""Runs the messages that a crashed worker held in a child process, whose death identifies the message that caused it.

The child is an ordinary worker with a concurrency of 1. Only its `DeliverySource` differs: the parent supplies each
delivery and keeps the lease. `runner` has the parent's policy, `process` its handle on a child, and `child` the rest.
"""
