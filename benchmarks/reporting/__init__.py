"""Aggregates samples, evaluates targets and formats the report."""
