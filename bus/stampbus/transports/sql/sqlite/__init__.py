"""SQLite, on the standard library's driver."""
