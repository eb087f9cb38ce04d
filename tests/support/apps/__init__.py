"""Applications that tests run."""
