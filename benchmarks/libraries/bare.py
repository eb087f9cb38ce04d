"""Shared by the bare clients, which use stampbus's drivers with no envelope, leases or retries."""

from pydantic import TypeAdapter

from benchmarks.workload import Order

BATCH_SIZE = 1000

_adapter = TypeAdapter(Order)
encode, decode = _adapter.serializer.to_json, _adapter.validator.validate_json
