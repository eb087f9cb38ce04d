"""Polls brokers and workers. Each is polled independently, so that an unresponsive one delays no other."""
