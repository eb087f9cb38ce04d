"""Constants and helpers that import nothing else from stampbus."""
