"""Batch handlers: their type hints, arguments and return values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args, get_origin

from stampbus.envelope import Envelope
from stampbus.errors import ConfigError
from stampbus.handlers.registry import Handler
from stampbus.stamps import NonSendableStamp


@dataclass(eq=False, slots=True)
class BatchSlotStamp(NonSendableStamp):
    """Lets `handle_message` postpone batch handlers in a worker, by setting `handlers` and `envelope`."""

    handlers: Sequence[Handler] = ()
    envelope: Envelope[Any] | None = None


def parse_batch_hint(hint: Any) -> tuple[Any, Literal["messages", "envelopes"] | None]:
    """Return the hint for one message, and the item type of the list, which is None unless `hint` is a batch."""
    if get_origin(hint) not in (list, Sequence) or not get_args(hint):
        return hint, None
    item = get_args(hint)[0]
    return (get_args(item)[0], "envelopes") if get_origin(item) is Envelope else (item, "messages")


def build_batch_argument(handler: Handler, envelopes: Sequence[Envelope[Any]]) -> list[Any]:
    return list(envelopes) if handler.batch_of == "envelopes" else [envelope.message for envelope in envelopes]


def get_batch_outcomes(handler: Handler, return_value: object, count: int) -> Sequence[Any]:
    """Return a result or an exception for each of the `count` messages."""
    if return_value is None:
        return [None] * count
    if not isinstance(return_value, list | tuple) or len(return_value) != count:
        raise ConfigError(f"Batch handler {handler.name} must return None, or a list with one outcome for each message")
    return [
        convert_to_exception(outcome) if isinstance(outcome, BaseException) else outcome for outcome in return_value
    ]


def convert_to_exception(error: BaseException) -> Exception:
    """Wrap a BaseException, such as SystemExit or a CancelledError from `gather`, so that it fails only its message."""
    return error if isinstance(error, Exception) else RuntimeError(f"The handler raised {error!r}")
