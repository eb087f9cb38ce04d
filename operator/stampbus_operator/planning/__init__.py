"""Pure functions that compute desired objects, replica counts and statuses."""
