"""The status port of a worker: its probes, `/status` and `/metrics`."""
