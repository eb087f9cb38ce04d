"""Storage for the statuses and results of jobs, and for the members of groups."""
