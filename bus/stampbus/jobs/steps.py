"""Messages that are encoded at dispatch and sent later: a chain's steps, a failure message and `on_complete`.

A step names its transports, so sending it needs none of the application's classes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from stampbus.claim_check.uploads import Upload, replace_large_body
from stampbus.envelope import Envelope
from stampbus.errors import ConfigError, DecodeError
from stampbus.sending.bus_names import record_bus_name, remove_bus_name
from stampbus.sending.destinations import DestinationResolver
from stampbus.sending.endpoint import Endpoint
from stampbus.sending.sender import encode_frame
from stampbus.serialization import native
from stampbus.serialization.frame import Frame, Header, Step, Workflow
from stampbus.serialization.serializer import get_delay_seconds, to_frame
from stampbus.stamps import BusNameStamp, ChainStamp, DeduplicateStamp, DispatchOnFailureStamp, WorkflowStamp

MAX_CHAIN_LENGTH = 1000


def get_chain_steps(envelope: Envelope[Any]) -> list[Envelope[Any]]:
    steps = [Envelope.wrap(message) for stamp in envelope.all(ChainStamp) for message in stamp.messages]
    if len(steps) > MAX_CHAIN_LENGTH:
        raise ConfigError(f"A ChainStamp takes at most {MAX_CHAIN_LENGTH} messages, got {len(steps)}")
    if any(step.last(ChainStamp) or step.last(DispatchOnFailureStamp) for step in steps):
        raise ConfigError("A step cannot have a ChainStamp or a DispatchOnFailureStamp. Put both on the first message.")
    return steps


def remove_chain_stamps(envelope: Envelope[Any]) -> Envelope[Any]:
    return envelope.without_all(ChainStamp).without_all(DispatchOnFailureStamp)


class StepEncoder:
    """Collects in `uploads` the bodies that must be stored before a step's reference is sent."""

    def __init__(self, bus: str, resolver: DestinationResolver) -> None:
        self.uploads: list[Upload] = []
        self._bus = bus
        self._resolver = resolver

    def attach_workflow(self, envelope: Envelope[Any], workflow: Workflow, endpoint: Endpoint) -> Envelope[Any]:
        """Replace the chain stamps of `envelope`, which goes to `endpoint`, with one WorkflowStamp."""
        self._validate_destinations(envelope, endpoint, is_job="job" in workflow)
        if stamp := envelope.last(DispatchOnFailureStamp):
            workflow["on_failure"] = self.encode_step(Envelope.wrap(stamp.message), endpoint)
        if envelope.last(ChainStamp):
            workflow["steps"] = []
            for step in get_chain_steps(envelope):
                endpoint = self.find_endpoint(step) or endpoint
                workflow["steps"].append(self.encode_step(step, endpoint))
        if stamp or "steps" in workflow:
            envelope = remove_chain_stamps(envelope)
        return envelope.with_stamps(WorkflowStamp(workflow))

    def _validate_destinations(self, envelope: Envelope[Any], first: Endpoint, *, is_job: bool) -> None:
        """Steps name this service's transports, and each subscriber of a topic would have an outcome of its own."""
        endpoints = [first, *map(self.find_endpoint, get_chain_steps(envelope))]
        for index, endpoint in enumerate(endpoints, 1):
            if not endpoint or not endpoint.is_external:
                continue
            is_topic = self._resolver.config.transports[endpoint.name].is_topic
            label = f"the {'topic' if is_topic else 'send_only transport'} {endpoint.name!r}"
            if is_job and is_topic:
                raise ConfigError(f"A job or a member of a group must have one outcome, so it cannot go to {label}")
            if index < len(endpoints) or envelope.last(DispatchOnFailureStamp):
                raise ConfigError(
                    f"Another service cannot continue a chain, so {label} can take only the last step of a "
                    "ChainStamp, and no message with a DispatchOnFailureStamp"
                )

    def find_endpoint(self, envelope: Envelope[Any]) -> Endpoint | None:
        """Return None if `envelope` has no route to a queue. Raise ConfigError if it has several routes."""
        endpoints, sync_transports = self._resolver.resolve(envelope)
        if endpoints and len(endpoints) + len(sync_transports) > 1:
            raise ConfigError(
                f"{type(envelope.message).__qualname__} is routed to several transports, but a message of a job, a "
                "group or a chain must have one outcome. Select one transport with a TransportNamesStamp."
            )
        return endpoints[0] if endpoints else None

    def encode_step(self, envelope: Envelope[Any], default_endpoint: Endpoint | None) -> Step:
        """An unrouted message is queued on `default_endpoint`, or else on the transport of the message before it."""
        resolver = self._resolver
        if envelope.last(DeduplicateStamp):
            raise ConfigError("A chain's later step, a failure message and on_complete cannot have a DeduplicateStamp")
        endpoints = resolver.resolve(envelope).endpoints or ([default_endpoint] if default_endpoint else [])
        if envelope.last(ChainStamp) or envelope.last(DispatchOnFailureStamp):
            if not (endpoint := self.find_endpoint(envelope) or default_endpoint):
                raise ConfigError("An on_complete with a ChainStamp or a DispatchOnFailureStamp needs a route")
            envelope = self.attach_workflow(envelope, {}, endpoint)
        frame, delay = to_frame(envelope, resolver.types, resolver.max_body_size), get_delay_seconds(envelope)
        bus_stamp = envelope.last(BusNameStamp)
        record_bus_name(frame.header, bus_stamp.bus_name if bus_stamp else self._bus, resolver.config)
        if any(endpoint.is_external for endpoint in endpoints):
            frame = remove_bus_name(frame)
        # The first of several copies to succeed would delete a body that they share.
        frame, upload = replace_large_body(frame, endpoints[0].body_storage if len(endpoints) == 1 else None)
        self.uploads += [upload] if upload else []
        for endpoint in endpoints:
            endpoint.validate_delay(delay)
            encode_frame(frame, endpoint)
            if "keys" in frame.header:
                resolver.validate_keyed_destination(endpoint.name)
        names = [endpoint.name for endpoint in endpoints]
        return {"payload": native.encode(frame).decode(), "transports": names, "delay": delay}


def decode_step(step: Step) -> Frame:
    return native.decode(step["payload"].encode())


def build_step_frame(step: Step, message_id: str, cause: Header) -> Frame:
    """Return `step` as a new message in the correlation and the trace of `cause`. Raises DecodeError."""
    frame = decode_step(step).with_due_time(step["delay"])
    header = frame.header
    header.setdefault("correlation_id", cause.get("correlation_id", message_id))
    header.setdefault("id", message_id)
    if "trace" in cause:
        header["trace"] = cause["trace"]
    return frame


def select_endpoints(step: Step, endpoints: Mapping[str, Endpoint], fallback: Endpoint) -> list[Endpoint]:
    """If the configuration lacks a transport, `fallback` takes the message. It is handled there, or fails visibly."""
    return [*dict.fromkeys(endpoints.get(name, fallback) for name in step["transports"])] or [fallback]


def iterate_claim_keys(steps: Sequence[Step]) -> Iterator[str]:
    """Yield the keys of the bodies that the claim check has stored for `steps`, and for the steps that follow them."""
    for step in steps:
        with suppress(DecodeError):
            yield from iterate_header_claim_keys(decode_step(step).header)


def iterate_header_claim_keys(header: Header) -> Iterator[str]:
    if "claim" in header:
        yield header["claim"]["key"]
    yield from iterate_claim_keys(list_unsent_steps(header.get("workflow", {})))


def list_unsent_steps(workflow: Workflow) -> list[Step]:
    has_failure_message = "on_failure" in workflow and not workflow.get("has_failed")
    return [*workflow.get("steps", ()), *([workflow["on_failure"]] if has_failure_message else [])]


def delete_claimed_bodies(keys: Iterable[str], endpoints: Mapping[str, Endpoint]) -> None:
    if keys := list(keys):
        for endpoint in endpoints.values():
            if endpoint.body_storage:
                endpoint.body_storage.delete_bodies(keys)
