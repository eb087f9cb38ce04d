"""The worker as an operating system process: stop signals, child processes, and what related processes share."""
