"""Symfony Messenger's wire format."""
