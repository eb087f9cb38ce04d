"""Long-running checks outside the test suite: random faults under load, and large backlogs."""
