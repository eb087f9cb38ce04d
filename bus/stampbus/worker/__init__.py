"""Consumes transports.

A `Receiver` fetches from one transport into a buffer. The `DeliveryQueue` gives the buffered deliveries to executors,
within the worker's `Capacity`. An `Executor` runs an `Attempt`, and `error_policy` decides which copies to republish.
The receiver's `LeaseManager` settles the delivery once the `Republisher` has sent them.

Only the class that declares a field writes it. A lock that is acquired for every message guards a section without
function calls: CPython does not preempt such a section, so busy threads form no lock convoy. That affects only speed.
"""

from stampbus.events import StopReason
from stampbus.worker.worker import Worker

__all__ = ["StopReason", "Worker"]
