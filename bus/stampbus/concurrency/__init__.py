"""Threads, greenlets, context variables and backoff."""
