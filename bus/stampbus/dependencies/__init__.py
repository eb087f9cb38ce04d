"""Dependency injection: providers, their scopes, and the arguments of handlers and listeners."""
