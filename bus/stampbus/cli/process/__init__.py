"""Control of the process that runs a command: interpreter tuning, exit, restart and descendant processes."""
