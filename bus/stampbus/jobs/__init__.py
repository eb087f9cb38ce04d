"""Jobs, chains and groups: the parts that producers, workers and the failures service share."""
