"""Registered handlers and their signatures."""
