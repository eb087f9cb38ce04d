"""Runs trials: the brokers, the producer and worker processes, and the measurements."""
