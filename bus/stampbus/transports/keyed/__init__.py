"""Queues for messages with an ordering key or a concurrency key."""
