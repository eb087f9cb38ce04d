from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from stampbus._internal.constants import MAX_MESSAGE_BYTES, MAX_RECEIVED_BYTES
from stampbus._internal.identifiers import generate_id
from stampbus.app.runtime import Runtime
from stampbus.claim_check.storage import BodyStorage
from stampbus.envelope import Envelope
from stampbus.errors import DecodeError
from stampbus.handlers.batch import BatchSlotStamp
from stampbus.sending.bus_names import select_bus_name
from stampbus.sending.deduplication import UniqueKey
from stampbus.sending.endpoint import Endpoint
from stampbus.serialization.frame import Frame, wrap_raw_payload
from stampbus.transports import Delivery
from stampbus.worker.jobs.tracker import WorkflowRun


@dataclass(slots=True, eq=False)
class Attempt:
    """One attempt to handle one delivery."""

    runtime: Runtime
    endpoint: Endpoint
    delivery: Delivery
    frame: Frame
    bus_name: str
    decode_error: DecodeError | None = None
    envelope: Envelope[Any] | None = None
    """Set once the body is decoded."""
    handled_envelope: Envelope[Any] | None = None
    """Set once the handlers have succeeded. It has their HandledStamps."""
    batch_slot: BatchSlotStamp | None = None
    """Set if the message may join a batch."""
    unique_key: UniqueKey | None = None
    """Set once the attempt holds the lock of its DeduplicateStamp's key."""
    body_storage: BodyStorage | None = None
    """Set once a body that the claim check has stored is read."""
    workflow_run: WorkflowRun | None = None
    """Set if the message belongs to a job, a group or a chain."""
    is_circuit_open: bool = False
    """Set if it failed while the circuit breaker was not closed. It then uses none of the message's attempts."""
    end_span: Callable[[BaseException | None], None] | None = None
    """Set if the span stays open until the batch has run."""

    @property
    def is_after_crash(self) -> bool:
        return "crashes" in self.frame.header or "suspect" in self.frame.header

    @property
    def is_waiting_for_batch(self) -> bool:
        return bool(self.batch_slot and self.batch_slot.handlers)


class Republish(NamedTuple):
    """A copy that a transport must confirm before the delivery is settled."""

    endpoint: Endpoint
    frame: Frame
    delay: float = 0.0
    error: BaseException | None = None
    """Set for a retry or a failure, as is `envelope` if the message was decoded."""
    envelope: Envelope[Any] | None = None
    is_failure: bool = False
    is_requeue: bool = False
    """The message was not attempted, because its type or bus is unknown or its unique key is locked."""


def decode_delivery(runtime: Runtime, endpoint: Endpoint, delivery: Delivery) -> Attempt:
    """Decode the frame, but not its body."""
    payload, decode_error = delivery.payload, None
    try:
        if len(payload) > MAX_RECEIVED_BYTES:
            raise DecodeError(
                f"The message takes {len(payload):,} bytes, over the limit of {MAX_MESSAGE_BYTES >> 20} MiB"
            )
        frame = endpoint.codec.decode(payload)
    except DecodeError as error:
        frame, decode_error = wrap_raw_payload(payload), error
    header = frame.header
    if "correlation_id" not in header or "id" not in header:
        header.setdefault("correlation_id", header.setdefault("id", generate_id()))
    return Attempt(runtime, endpoint, delivery, frame, select_bus_name(header, runtime.config), decode_error)
