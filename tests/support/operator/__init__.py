"""A fake API server and resource builders for the operator's tests."""
