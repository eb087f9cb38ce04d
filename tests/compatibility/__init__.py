"""Tests against the released commit: its stored data, its running processes and its public names.

A failure here means that an upgrade breaks users, so fix the product and leave these tests and fixtures unchanged.
After moving or renaming an internal name, update `adapter.py`.
"""
