"""Sends encoded messages to transports."""
