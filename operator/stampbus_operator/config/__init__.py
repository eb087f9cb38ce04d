"""Pure functions that convert an app's resources to its stampbus.yaml."""
