"""How a frame's `keys` header selects the keyed queue, and how the two queues of a transport add up."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain
from operator import countOf

from stampbus._internal.identifiers import compute_digest
from stampbus.config import Config
from stampbus.errors import ConfigError
from stampbus.serialization.frame import Header
from stampbus.transports import Depth, Outgoing, TransportOptions, TransportSpec, split_into_batches
from stampbus.transports.keyed.base import DIGEST_LENGTH, MAX_ADMITTED_COUNT, KeyDigests, KeyedOutgoing

KEY_STAMPS = "An OrderingKeyStamp or a ConcurrencyKeyStamp"


def compute_key_digests(header: Header) -> KeyDigests | None:
    """Return None if the message waits in the plain queue.

    A deferred message has yet to be sent. In an outbox, only the ordering key applies, so that it is relayed in order.
    """
    keys, relay_to = header.get("keys", {}), header.get("relay_to", "")
    if "deferred" in header:
        return None
    ordering = _compute_key_digest(relay_to, keys["ordering"]) if "ordering" in keys else ""
    if "concurrency" in keys and not relay_to:
        limit = min(keys.get("limit", 1), MAX_ADMITTED_COUNT)
        return KeyDigests(ordering, _compute_key_digest("", keys["concurrency"]), limit)
    return KeyDigests(ordering) if ordering else None


@lru_cache(maxsize=4096)
def _compute_key_digest(relay_to: str, key: str) -> str:
    return compute_digest(relay_to, key)[:DIGEST_LENGTH]


def validate_keyed_transport(config: Config, name: str) -> None:
    """Raise ConfigError if the configuration gives the transport no keyed queue of its own."""
    settings = config.transports[name]
    if settings.spec.layout:
        raise ConfigError(f"{KEY_STAMPS} cannot be sent to {name!r}, whose queue is shared with {settings.spec.layout}")
    store = config.get_store_name(name, KEY_STAMPS)
    for other_name in [] if settings.driver.has_store else config.work_transports:
        other = config.transports[other_name]
        is_in_store = other_name != name and other.store == store and not other.driver.has_store
        if is_in_store and build_stored_queue_name(other.spec) == build_stored_queue_name(settings.spec):
            raise ConfigError(
                f"{KEY_STAMPS} cannot be sent to {name!r}, which shares the store {store!r} and its queue_name with "
                f"{other_name!r}. Give one of them another `store` or `queue_name`."
            )


def build_stored_queue_name(spec: TransportSpec[TransportOptions]) -> str:
    """Name a keyed queue in a store. The host is left out, since one broker may have several names."""
    return f"{'/'.join(spec.dsn.segments).strip('/')}/{spec.options.queue_name}"


def split_by_queue(messages: Sequence[Outgoing], max_batch_size: int) -> Iterator[list[Outgoing]]:
    """Split into batches of plain messages, followed by batches of keyed ones."""
    if KeyedOutgoing not in map(type, messages):
        return split_into_batches(messages, max_batch_size)
    plain = [message for message in messages if type(message) is not KeyedOutgoing]
    keyed: list[Outgoing] = [message for message in messages if type(message) is KeyedOutgoing]
    return chain(split_into_batches(plain, max_batch_size), split_into_batches(keyed, max_batch_size))


def restore_order(messages: Sequence[Outgoing], ids: list[str | None]) -> list[str | None]:
    """Take `ids` in the order of `split_by_queue`, and return them in that of `messages`."""
    if len(messages) < 2 or not (keyed_count := countOf(map(type, messages), KeyedOutgoing)):
        return ids
    plain_ids, keyed_ids = iter(ids), iter(ids[-keyed_count:])
    return [next(keyed_ids if type(message) is KeyedOutgoing else plain_ids) for message in messages]


def add_depths(plain: Depth, keyed: Depth) -> Depth:
    """A count that the broker cannot report stays unknown."""
    return Depth(
        plain.ready + keyed.ready,
        None if plain.in_flight is None else plain.in_flight + (keyed.in_flight or 0),
        None if plain.delayed is None else plain.delayed + (keyed.delayed or 0),
        min((seconds for seconds in (plain.next_due, keyed.next_due) if seconds is not None), default=None),
        plain.oldest_age,
        keyed.parked,
        keyed.blocked_keys,
    )
