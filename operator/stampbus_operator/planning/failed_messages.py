"""A summary of a failure queue, and the FailedMessage resources that show its newest failures. Pure."""

import re
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from stampbus.admin.failures import Failure
from stampbus.serialization.frame import wrap_raw_payload
from stampbus_operator.api import formatting, names
from stampbus_operator.api.v1alpha1 import FailedMessage, Json, MessageApp
from stampbus_operator.api.v1alpha1.app import MAX_FAILED_MESSAGES, ErrorCount
from stampbus_operator.api.v1alpha1.failed_message import FailedMessageSpec
from stampbus_operator.planning import manifests

_TRACEBACK_CHARACTERS = 2500
_PAYLOAD_CHARACTERS = 1000
_TOP_ERRORS = 10

# Text is truncated only after redaction. Until then a margin is kept, so that no credential is split.
_MARGIN = 1000

_FailureKind = tuple[str | None, str, str]


class FailureSummary(NamedTuple):
    by_transport: Counter[str]
    by_error: Counter[tuple[str, str]]
    newest: list[Failure]
    """The failures that `select_failures` may choose, oldest first."""

    @property
    def total(self) -> int:
        return self.by_transport.total()


def summarize_failures(failures: Iterable[Failure]) -> FailureSummary:
    """`failures` come oldest first. Memory does not grow with their number or size."""
    by_transport: Counter[str] = Counter()
    by_error: Counter[tuple[str, str]] = Counter()
    newest: deque[Failure] = deque(maxlen=MAX_FAILED_MESSAGES)
    newest_by_kind: OrderedDict[_FailureKind, Failure] = OrderedDict()
    for failure in failures:
        by_transport[failure.transport or ""] += 1
        by_error[failure.type[:_MARGIN], failure.error_class[:_MARGIN]] += 1
        newest.append(_truncate_failure(failure))
        kind = _get_kind(failure)
        newest_by_kind[kind] = newest[-1]
        newest_by_kind.move_to_end(kind)
        if len(newest_by_kind) > MAX_FAILED_MESSAGES:
            newest_by_kind.popitem(last=False)
    recent_kinds = set(map(_get_kind, newest))
    older = [failure for kind, failure in newest_by_kind.items() if kind not in recent_kinds]
    return FailureSummary(by_transport, Counter(dict(by_error.most_common(10 * _TOP_ERRORS))), [*older, *newest])


def select_failures(summaries: Mapping[str, FailureSummary]) -> list[tuple[str, Failure]]:
    """Return failures with their failure transport, by priority: the newest of each kind, then the rest by age."""
    candidates = [(queue, failure) for queue, summary in summaries.items() for failure in summary.newest]
    candidates.sort(key=lambda candidate: (candidate[1].failed_at, candidate[1].id), reverse=True)
    newest_by_kind = {_get_kind(failure): failure for _, failure in reversed(candidates)}
    return sorted(candidates, key=lambda candidate: newest_by_kind[_get_kind(candidate[1])] is not candidate[1])


def _get_kind(failure: Failure) -> _FailureKind:
    return failure.transport, failure.type, failure.error_class


def rank_errors(summaries: Iterable[FailureSummary]) -> list[ErrorCount]:
    counts = sum((summary.by_error for summary in summaries), Counter())
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:_TOP_ERRORS]
    return [
        ErrorCount(type=formatting.format_name(message_type), error_class=formatting.format_name(error), count=count)
        for (message_type, error), count in ranked
    ]


def get_resource_name(app: str, failure_transport: str, failure: Failure, *, is_id_taken: bool = False) -> str:
    """Return the failure's id, unless it is no valid name or another FailedMessage has it."""
    if re.fullmatch(r"[0-9a-z]{1,63}", failure.id) and not is_id_taken:
        return failure.id
    return f"{app}-{names.compute_digest(failure_transport, failure.id)}"


def build_failed_message(app: MessageApp, failure_transport: str, failure: Failure, name: str | None = None) -> Json:
    payload = failure.payload.decode(errors="replace") if app.spec.failed_messages.include_payload else None
    spec = FailedMessageSpec(
        app=app.name,
        id=formatting.format_name(failure.id),
        type=formatting.format_name(failure.type),
        transport=formatting.format_name(failure.transport or ""),
        failure_transport=failure_transport,
        error_class=formatting.format_name(failure.error_class),
        error=formatting.format_line(failure.error, 200),
        attempts=failure.attempts,
        failed_at=formatting.format_timestamp(failure.failed_at),
        correlation_id=failure.correlation_id and formatting.format_line(failure.correlation_id),
        trace_id=failure.trace_id and formatting.format_name(failure.trace_id),
        blocked_key=failure.blocked_key and formatting.format_line(failure.blocked_key),
        traceback=formatting.format_tail(failure.traceback, _TRACEBACK_CHARACTERS) or None,
        payload=None if payload is None else formatting.format_line(payload, _PAYLOAD_CHARACTERS),
    )
    labels = {
        names.APP_LABEL: app.name,
        names.TRANSPORT_LABEL: names.to_label_value(spec.transport),
        names.TYPE_LABEL: names.to_label_value(spec.type),
        names.ERROR_LABEL: names.to_label_value(spec.error_class),
    }
    return {
        "apiVersion": names.API_VERSION,
        "kind": FailedMessage.__name__,
        "metadata": manifests.build_owned_metadata(
            app, name or get_resource_name(app.name, failure_transport, failure), labels
        ),
        "spec": spec.to_json(),
    }


def _truncate_failure(failure: Failure) -> Failure:
    frame = wrap_raw_payload(failure.payload[: _PAYLOAD_CHARACTERS + _MARGIN])
    if failure.blocked_key:
        header = failure.frame.header
        frame = frame.replace_headers(keys=header["keys"], failure=header["failure"] | {"traceback": ""})
    return replace(
        failure,
        error_message=failure.error_message[: 2 * _MARGIN],
        traceback=failure.traceback[-_TRACEBACK_CHARACTERS - _MARGIN :],
        frame=frame,
    )
