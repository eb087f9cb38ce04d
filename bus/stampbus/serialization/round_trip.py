"""Compares a value with its decoded copy, and returns the corrections that make the copy indistinguishable."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import lru_cache
from typing import Any, get_args
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, Secret, SecretBytes, SecretStr
from pydantic_core import TzInfo

from stampbus.serialization.attributes import get_attribute_reader, get_field_names, has_fields, is_cached_property
from stampbus.serialization.corrections import (
    apply_corrections,
    decode_attribute,
    encode_attribute,
    register_class,
    sort_members,
)
from stampbus.serialization.frame import Correction

_EQUALITY_CLASSES = frozenset({str, int, bytes, UUID, date, timedelta})
"""Two equal instances of one of these classes are indistinguishable."""
_SEQUENCE_CLASSES = (list, tuple, deque)
_MISSING = object()
_active_attribute_ids: ContextVar[frozenset[int]] = ContextVar("active_attribute_ids", default=frozenset())
"""The ids of the non-field attributes that are being compared. Unlike fields, they can form cycles."""


class MismatchError(Exception):
    """A difference that no correction removes."""

    def __init__(self, reason: str = "would arrive changed", *path: object) -> None:
        self.reason, self.path = reason, list(path)

    def __str__(self) -> str:
        return f"{'.'.join(map(str, self.path)) or 'it'} {self.reason}"


def find_corrections(sent: Any, received: Any) -> list[Correction]:
    """Raises MismatchError. Fields must be equal without corrections, because older workers ignore those."""
    sent_class: type = type(sent)
    if sent_class is type(received):
        return _select_comparison(sent_class)(sent, received)  # type: ignore[arg-type]
    if not has_fields(sent_class) and _is_convertible(sent, received):
        conversion: Correction = ((), "class", register_class(sent_class))
        try:
            converted = apply_corrections(received, [conversion])
        except Exception:  # The constructor is the user's code.
            converted = received
        if type(converted) is sent_class:
            return [conversion, *find_corrections(sent, converted)]
    raise MismatchError(
        f"is {sent_class.__name__}, but would arrive as {type(received).__name__}. Check its annotation."
    )


def _is_convertible(sent: Any, received: Any) -> bool:
    for base in (_SEQUENCE_CLASSES, Mapping, datetime):
        if isinstance(sent, base) and isinstance(received, base):
            return True
    return _is_equal(sent, received)


def _is_equal(sent: Any, received: Any) -> bool:
    try:
        return bool(sent == received or (sent != sent and received != received))
    except (ValueError, ArithmeticError):  # An array has no truth value, and a signaling NaN cannot be compared.
        return False


@lru_cache(maxsize=4096)
def _select_comparison(value_class: type) -> Callable[[Any, Any], list[Correction]]:
    if has_fields(value_class):
        return _compare_models if issubclass(value_class, BaseModel) else _compare_attributes
    comparisons: list[tuple[Any, Callable[[Any, Any], list[Correction]]]] = [
        ((float, Decimal), _compare_numbers),
        ((datetime, time), _compare_times),
        (_SEQUENCE_CLASSES, _compare_sequences),
        (Mapping, _compare_mappings),
        ((set, frozenset), _compare_sets),
        ((Secret, SecretStr, SecretBytes), _compare_secrets),
        ((str, int, bytes), _compare_by_equality),
    ]
    compare = next((compare for bases, compare in comparisons if issubclass(value_class, bases)), None)
    if compare is None:
        return _compare_objects
    if not value_class.__dictoffset__:
        return compare

    def compare_subclass(sent: Any, received: Any) -> list[Correction]:
        if sent is not received and _compare_attributes(sent, received):
            raise MismatchError("has attributes that would not arrive")
        return compare(sent, received)

    return compare_subclass


def _compare_by_equality(sent: Any, received: Any) -> list[Correction]:
    if not _is_equal(sent, received):
        raise MismatchError
    return []


def _compare_objects(sent: Any, received: Any) -> list[Correction]:
    # An object that the class creates for itself, such as a lock, has no `__eq__`, so its attributes are compared.
    has_equality = any("__eq__" in vars(base) for base in type(sent).__mro__[:-1])
    if _active_attribute_ids.get() and not has_equality and not callable(sent):
        if _compare_attributes(sent, received):
            raise MismatchError
        return []
    return _compare_by_equality(sent, received)


def _compare_secrets(sent: Any, received: Any) -> list[Correction]:
    if sent != received:
        raise MismatchError("is a secret, which would arrive masked. Send a reference to it.")
    return []


def _compare_numbers(sent: Any, received: Any) -> list[Correction]:
    if (type(sent) is float and sent == received != 0) or str(sent) == str(received):
        return []
    _compare_by_equality(sent, received)
    return [((), "number", str(sent))]


def _compare_times(sent: Any, received: Any) -> list[Correction]:
    zone = sent.tzinfo
    corrections: list[Correction] = []
    if zone is received.tzinfo:
        if sent != received:
            raise MismatchError
    else:
        # == is false for a time in a repeated hour, if the other operand has another tzinfo.
        offset = sent.utcoffset()
        if offset != received.utcoffset() or sent.replace(tzinfo=None) != received.replace(tzinfo=None):
            raise MismatchError
        if key := _get_zone_key(sent):
            corrections.append(((), "zone", key))
            return [*corrections, ((), "fold", 1)] if sent.fold else corrections
        if offset is None:
            raise MismatchError("has a tzinfo that would not arrive. Use a ZoneInfo.")
        if repr(zone) != repr(received.tzinfo):
            seconds, name = offset.total_seconds(), sent.tzname()
            names = [name] if name and name != timezone(offset).tzname(None) else []
            corrections.append(
                ((), "offset", ["TzInfo", seconds] if type(zone) is TzInfo else ["timezone", seconds, *names])
            )
    if sent.fold != received.fold:
        corrections.append(((), "fold", sent.fold))
    return corrections


def _get_zone_key(value: datetime | time) -> str | None:
    """Return the key of the ZoneInfo that gives `value` the same offset as its own tzinfo, if that has a key."""
    key: str | None = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)  # pytz has `zone`.
    if not key:
        return None
    try:
        zone = ZoneInfo(key)
    except (KeyError, ValueError, OSError):
        if isinstance(value.tzinfo, ZoneInfo):
            raise MismatchError(f"has the time zone {key!r}, which ZoneInfo cannot load") from None
        return None
    # Without `localize`, a pytz zone has its oldest offset, such as +00:53 for Berlin.
    offsets = (value.replace(tzinfo=zone, fold=fold).utcoffset() for fold in (0, 1))
    return key if zone is value.tzinfo or value.utcoffset() in offsets else None


def _compare_items(items: Iterable[tuple[Any, Any]], received: Any) -> dict[Any, list[Correction]]:
    """Compare each `(key, sent_item)` with `received[key]`. Return the corrections by key, for items that need any."""
    corrections_by_key = {}
    for key, sent_item in items:
        received_item = received[key]
        if sent_item is received_item or (
            type(sent_item) is type(received_item)
            and type(sent_item) in _EQUALITY_CLASSES
            and sent_item == received_item
        ):
            continue
        try:
            if corrections := find_corrections(sent_item, received_item):
                corrections_by_key[key] = corrections
        except MismatchError as error:
            error.path.insert(0, key)
            raise
    return corrections_by_key


def _prefix_paths(corrections_by_key: dict[Any, list[Correction]], item_count: int = 0) -> list[Correction]:
    """If all of `item_count` items need the same corrections, these are listed once, under the step None."""
    if len(corrections_by_key) == item_count > 1:
        first = next(iter(corrections_by_key.values()))
        if all(corrections == first for corrections in corrections_by_key.values()):
            corrections_by_key = {None: first}
    return [
        ((step, *path), operation, argument)
        for step, corrections in corrections_by_key.items()
        for path, operation, argument in corrections
    ]


def _compare_sequences(sent: Sequence[Any], received: Sequence[Any]) -> list[Correction]:
    if len(sent) != len(received):
        raise MismatchError
    corrections_by_key = _compare_items(enumerate(sent), received)
    corrections = _prefix_paths(corrections_by_key, len(sent)) if corrections_by_key else []
    if type(sent) is deque and type(received) is deque and sent.maxlen != received.maxlen:
        corrections.append(((), "maxlen", sent.maxlen))
    return corrections


def _compare_mappings(sent: Mapping[Any, Any], received: Mapping[Any, Any]) -> list[Correction]:
    corrections: list[Correction] = []
    sent_keys, received_keys = list(sent), list(received)
    if sent_keys != received_keys and sent.keys() == received.keys():
        # A TypedDict is decoded in the order of its declaration.
        corrections.append(((), "order", sent_keys))
        received_keys.sort(key={key: index for index, key in enumerate(sent)}.__getitem__)
    try:
        key_corrections = _compare_sequences(sent_keys, received_keys)
    except MismatchError:
        raise MismatchError("has keys that would arrive changed. Check its annotation.") from None
    if key_corrections:
        corrections.append(((), "keys", key_corrections))
    received_items = dict(zip(sent_keys, map(received.__getitem__, received_keys), strict=True))
    if corrections_by_key := _compare_items(sent.items(), received_items):
        steps = {key: key if type(key) is str else index for index, key in enumerate(sent)}
        corrections += _prefix_paths({steps[key]: item for key, item in corrections_by_key.items()}, len(sent))
    if corrections and not isinstance(sent, dict):
        raise MismatchError("has items that would arrive changed. Use a dict.")
    if isinstance(sent, defaultdict) and sent.default_factory is not getattr(received, "default_factory", None):
        corrections.append(((), "default_factory", getattr(sent.default_factory, "__name__", "")))
        if apply_corrections(defaultdict(), corrections[-1:]).default_factory is not sent.default_factory:
            raise MismatchError("has a default_factory that would not arrive. Use a dict.")
    return corrections


def _compare_sets(sent: Any, received: Any) -> list[Correction]:
    if sent != received:
        raise MismatchError
    sent_members, received_members = {member: member for member in sent}, sort_members(received)
    corrections = _compare_sequences([sent_members[member] for member in received_members], received_members)
    return [((), "members", corrections)] if corrections else []


def _compare_models(sent: BaseModel, received: BaseModel) -> list[Correction]:
    corrections = _compare_attributes(sent, received)
    if sent.__pydantic_fields_set__ != received.__pydantic_fields_set__:
        corrections.append(((), "fields_set", sorted(sent.__pydantic_fields_set__)))
    return corrections


def _compare_attributes(sent: Any, received: Any) -> list[Correction]:
    sent_class: type = type(sent)
    read_attributes, names = get_attribute_reader(sent_class), _get_declared_names(sent_class)
    sent_state, received_state = read_attributes(sent), read_attributes(received)
    if sent_state.keys() == names == received_state.keys():
        corrections_by_key = _compare_items(sent_state.items(), received_state)
        return _prefix_paths(corrections_by_key) if corrections_by_key else []
    fields = get_field_names(sent)
    received_fields = {name: received_state.get(name, getattr(received, name, None)) for name in fields}
    sent_fields = ((name, sent_state.get(name, getattr(sent, name, None))) for name in fields)
    corrections = _prefix_paths(_compare_items(sent_fields, received_fields))
    for name in sent_state | received_state:
        if name == "__orig_class__" and name in sent_state:
            corrections.append(((), "type_arguments", [*map(register_class, get_args(sent_state[name]))]))
        elif name not in received_fields and not is_cached_property(sent, name):
            corrections += _compare_non_field(name, sent_state.get(name, _MISSING), received_state.get(name, _MISSING))
    return corrections


@lru_cache(maxsize=4096)
def _get_declared_names(value_class: Any) -> frozenset[str]:
    return frozenset(
        getattr(value_class, "__pydantic_fields__", None) or getattr(value_class, "__dataclass_fields__", ())
    )


def _compare_non_field(name: str, sent: Any, received: Any) -> list[Correction]:
    """The body lacks such an attribute, so a correction holds its value unless the class derives it again."""
    if sent is received or id(sent) in _active_attribute_ids.get():
        return []
    token = _active_attribute_ids.set(_active_attribute_ids.get() | {id(sent)})
    try:
        try:
            if not find_corrections(sent, received):
                return []
        except MismatchError:
            pass
        try:
            class_name, text = encode_attribute(sent)
            corrections = find_corrections(sent, decode_attribute(class_name, text))
        except (MismatchError, ValueError):
            raise MismatchError(
                "is not a field, and its value would not arrive. Declare it as a field.", name
            ) from None
        return [((), "attribute", [name, class_name, text]), *_prefix_paths({name: corrections})]
    finally:
        _active_attribute_ids.reset(token)
