"""The subcommands of `stampbus`."""
