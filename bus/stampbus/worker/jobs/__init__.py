"""The worker's part of jobs, groups and chains: their statuses before an attempt, and their outcomes after it."""
