"""Benchmarks stampbus against other Python task queues. Run `python -m benchmarks --help`."""
