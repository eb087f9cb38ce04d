"""The application object, its buses, and its runtime for one configuration."""
