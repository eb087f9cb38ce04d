"""A handler cannot distinguish the message that it receives from the one that was dispatched."""

import dataclasses
import enum
import random
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, make_dataclass
from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import cached_property
from types import SimpleNamespace
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
import pytz
from dateutil import tz
from pydantic import BaseModel, Field, PrivateAttr, create_model
from typing_extensions import TypedDict

from stampbus import App, ConfigError, EncodeError, Envelope, NoHandlerError, Stamp
from stampbus._internal.identifiers import get_qualified_name
from stampbus.cli.commands.dispatch import _validate_lossless_input
from stampbus.errors import DecodeError, UnknownTypeError
from stampbus.serialization import native
from stampbus.serialization.message_types import MessageTypes
from stampbus.serialization.schema import get_schema
from stampbus.serialization.serializer import to_envelope, to_frame
from stampbus.testing import Harness
from tests.support.apps.simple import create_queued_app

T = TypeVar("T")
BERLIN = ZoneInfo("Europe/Berlin")
Status = enum.StrEnum("Status", ["OPEN", "CLOSED"])
Priority = enum.IntEnum("Priority", ["LOW", "HIGH"])
Level = enum.Enum("Level", ["LOW", "HIGH"])


class Credit(NamedTuple):
    amount: float


class Debit(NamedTuple):
    amount: float


class Slug(str):
    pass


class Options(TypedDict):
    first: int
    second: float


class LowAlert(BaseModel):
    level: Literal[Level.LOW] = Level.LOW


class HighAlert(BaseModel):
    level: Literal[Level.HIGH] = Level.HIGH


class Patch(BaseModel):
    name: str | None = None
    id: UUID = Field(default_factory=uuid4)
    _tenant: Any = PrivateAttr("public")

    @cached_property
    def label(self):
        return object()


def create_patch(tenant):
    patch = Patch()
    patch._tenant = tenant
    return patch


HASHABLE_CASES = [
    (Status | str, [Status.OPEN, "open", Slug("open")]),
    (int | Priority, [1, Priority.LOW, Priority.HIGH]),
    (Level, list(Level)),
    (Literal[Priority.HIGH, Level.LOW], [Priority.HIGH, Level.LOW]),
    (Decimal, [Decimal("1.50"), Decimal("1E+3"), Decimal("-0")]),
    (datetime, [datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 7, 1, tzinfo=BERLIN), datetime(2026, 1, 1, fold=1)]),
]
CASES = [
    *HASHABLE_CASES,
    (float, [1, -0.0, 0.0, 0.1, True, float("nan")]),
    (Credit | Debit, [Credit(5), Debit(5), Debit(0.5)]),
    (datetime, [datetime(2025, 10, 26, 2, 30, fold=fold, tzinfo=BERLIN) for fold in (0, 1)]),
    (datetime, [datetime(2026, 3, 29, 2, 30, tzinfo=BERLIN)]),
    (time, [time(9, tzinfo=timezone(timedelta(hours=1), "CET")), time(9, tzinfo=BERLIN)]),
    (Any, [(1, [2]), Status.OPEN, OrderedDict(a=Priority.LOW), Counter("aab"), 2**70, -0.0]),
    (dict[str, list[int]], [defaultdict(list, a=[1])]),
    (dict[datetime, float], [{datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=BERLIN): 1}]),
    (Literal[Level.LOW] | int, [1]),
    (Annotated[LowAlert | HighAlert, Field(discriminator="level")], [LowAlert(), HighAlert()]),
    (Sequence[int], [(1, 2), [1, 2]]),
    (deque[int], [deque([1], maxlen=3)]),
    (Options, [{"second": 1, "first": 2}]),
    (Patch, [Patch(), Patch(name=None), *map(create_patch, ["acme", UUID(int=1), (1, Status.OPEN)])]),
]


def generate_case(generator, depth):
    """Return a random hint, and a function that generates its values."""
    shape = generator.choice(["leaf", "list", "dict", "set", "class"]) if depth else "leaf"
    if shape == "leaf":
        hint, values = generator.choice(CASES)
        return hint, lambda: generator.choice(values)
    if shape == "class":
        return generate_class(generator, depth - 1)
    key_hint, keys = generator.choice(HASHABLE_CASES)
    if shape == "set":
        return frozenset[key_hint], lambda: frozenset(generator.sample(keys, 2))
    hint, create_value = generate_case(generator, depth - 1)
    if shape == "list":
        return list[hint], lambda: [create_value() for _ in range(generator.randrange(4))]
    if key_hint == int | Priority:
        key_hint, keys = Priority, list(Priority)
    return dict[key_hint, hint], lambda: {key: create_value() for key in generator.sample(keys, 2)}


def generate_class(generator, depth):
    cases = {f"field_{index}": generate_case(generator, depth) for index in range(generator.randint(1, 3))}
    name = f"Generated{generator.getrandbits(32)}"
    if generator.random() < 0.5:
        message_class = create_model(name, **{field: (hint, ...) for field, (hint, _) in cases.items()})
        constructor = message_class.model_construct
    else:
        options = {"frozen": generator.random() < 0.5, "slots": generator.random() < 0.5}
        constructor = message_class = make_dataclass(name, [(key, case[0]) for key, case in cases.items()], **options)
    return message_class, lambda: constructor(**{field: create() for field, (_, create) in cases.items()})


def describe_value(value):
    if isinstance(value, BaseModel):
        content = describe_value(dict(value)), value.model_fields_set, describe_value(value.__pydantic_private__)
    elif dataclasses.is_dataclass(value):
        content = [describe_value(getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif isinstance(value, dict):
        content = [*map(describe_value, value.items())], getattr(value, "default_factory", None)
    elif isinstance(value, list | tuple):
        content = [*map(describe_value, value)]
    elif isinstance(value, frozenset):
        content = sorted(map(describe_value, value), key=repr)
    else:
        content = repr(value)
    return type(value), content


def encode_and_decode(message, *stamps):
    types = MessageTypes()
    types.add(type(message))
    frame = native.decode(native.encode(to_frame(Envelope(message, stamps), types)))
    return to_envelope(frame.replace_headers(id="m", correlation_id="c"), types)


@pytest.mark.parametrize(("hint", "values"), CASES)
def test_value_arrives_identical(hint, values):
    message_class = make_dataclass("Holder", [("value", hint)])
    for value in values:
        assert describe_value(encode_and_decode(message_class(value)).message.value) == describe_value(value)


def test_generated_message_classes_arrive_identical():
    for seed in range(60):
        _, create_message = generate_class(random.Random(seed), 2)
        for message in (create_message() for _ in range(4)):
            assert describe_value(encode_and_decode(message).message) == describe_value(message), seed


def test_stamp_arrives_identical():
    @dataclass(frozen=True)
    class AuditStamp(Stamp):
        at: datetime
        status: Status | str

    stamp = AuditStamp(datetime(2026, 7, 1, tzinfo=BERLIN), Status.OPEN)
    assert repr(encode_and_decode(Patch(), stamp).last(AuditStamp)) == repr(stamp)


def test_body_without_corrections_has_the_same_field_values():
    patch = Patch(name="Ada")
    assert dict(get_schema(Patch).load(to_frame(Envelope(patch), MessageTypes()).body)) == dict(patch)


def test_corrections_for_another_version_of_the_class_are_skipped():
    corrections = [(("removed", 0), "zone", "UTC"), (("name",), "class", "absent.Class"), ((), "future", 1)]
    assert get_schema(Patch).load(b'{"name": "Ada"}', corrections).name == "Ada"


def test_private_attribute_with_arbitrary_object_is_rejected_by_name():
    with pytest.raises(EncodeError, match="_tenant"):
        encode_and_decode(create_patch(SimpleNamespace(name="acme")))


def test_cached_properties_and_derived_attributes_are_accepted():
    class Guarded(Patch):
        _lock: Any = PrivateAttr(default_factory=threading.Lock)

    message = Guarded(name="Ada")
    assert message.label
    assert encode_and_decode(message).message.name == "Ada"


def test_json_number_keeps_digits_in_decimal_and_cli_rejects_float_rounding():
    message_class = make_dataclass("Payment", [("amounts", list[Decimal]), ("rate", float)])
    message = get_schema(message_class).load(b'{"amounts": [1234567890.123456789012, 1.50], "rate": 0.1}')
    assert ([*map(str, message.amounts)], message.rate) == (["1234567890.123456789012", "1.50"], 0.1)
    with pytest.raises(DecodeError, match=r"Payment\.rate"):
        _validate_lossless_input({"rate": Decimal("0.123456789012345678901")}, {"rate": 0.12345678901234568}, "Payment")


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("create_app", [App, create_queued_app])
def test_generic_message_reaches_only_the_handler_of_its_type_argument(create_app, frozen):
    @dataclass(frozen=frozen)
    class Deleted(Generic[T]):
        ids: list[T]

    app, calls = create_app(), []
    app.handler(lambda message: calls.append(int), handles=Deleted[int], name="int")
    app.handler(lambda message: calls.append(str), handles=Deleted[str], name="str")
    with Harness(app) as harness:
        for message in [Deleted[str](["7"]), Deleted([7]), Deleted[str]([])]:
            app.dispatch(message)
        harness.drain()
    assert calls == [str, int, str]


def test_frozen_generic_without_typed_field_skips_sole_handler_of_other_argument():
    @dataclass(frozen=True)
    class Deleted(Generic[T]):
        id: int

    class DebitDeleted(Deleted[Debit]):
        pass

    app, calls = App(), []
    app.handler(lambda message: calls.append(message), handles=Deleted[Credit], name="credit")
    app.dispatch(Deleted[Credit](1))
    for message in (Deleted[Debit](2), DebitDeleted(3), encode_and_decode(Deleted[Debit](4)).message):
        with pytest.raises(NoHandlerError):
            app.dispatch(message)
    app.dispatch(Deleted(5))
    app.handler(lambda message: calls.append(message), handles=Deleted[Debit], name="debit")
    with pytest.raises(ConfigError, match="do not show whether"):
        app.dispatch(Deleted(6))
    assert calls == [Deleted(1), Deleted(5)]
    with pytest.raises(dataclasses.FrozenInstanceError):
        calls[0].id = 7


@pytest.mark.parametrize("options", [{"frozen": True}, {"slots": True}])
def test_generic_with_unrecorded_argument_is_rejected_by_sole_handler(options):
    @dataclass(**options)
    class Deleted(Generic[T]):
        id: int

    frame = to_frame(Envelope(Deleted[Debit](1)), MessageTypes())
    app = App()
    app.handler(lambda message: None, handles=Deleted[Credit], name="credit")
    with pytest.raises(ConfigError, match="do not show whether"):
        app.dispatch(get_schema(Deleted).load(frame.body, frame.header["corrections"]))


def test_pydantic_generics_with_same_short_argument_name_are_distinguished():
    class Changed(BaseModel, Generic[T]):
        item: T

    first, second = (create_model("Item", __module__=module, id=int) for module in ("first", "second"))
    messages = [Changed[list[item_class]](item=[item_class(id=1)]) for item_class in (first, second)]
    messages += [Changed[item_class](item=item_class(id=1)) for item_class in (first, second)]
    types = MessageTypes()
    types.add(Changed)
    for message in messages:
        frame = to_frame(Envelope(message), MessageTypes()).replace_headers(id="m", correlation_id="c")
        assert type(to_envelope(native.decode(native.encode(frame)), types).message) is type(message)
    with pytest.raises(UnknownTypeError, match=r"third\.Item"):
        to_envelope(frame.replace_headers(type_arguments=["third.Item"]), types)
    with pytest.raises(DecodeError, match="Several classes"):
        to_envelope(frame.replace_headers("type_arguments"), types)


@pytest.mark.parametrize(
    ("value", "zone_key"),
    [
        (pytz.timezone("Europe/Berlin").localize(datetime(2025, 10, 26, 2, 30), is_dst=True), "Europe/Berlin"),
        (pytz.timezone("Europe/Berlin").localize(datetime(2025, 10, 26, 2, 30), is_dst=False), "Europe/Berlin"),
        (datetime(2026, 7, 1, tzinfo=pytz.timezone("Europe/Berlin")), None),
        (datetime(2026, 7, 1, tzinfo=pytz.utc), "UTC"),
        (datetime(2026, 7, 1, tzinfo=pytz.FixedOffset(90)), None),
        (datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=tz.gettz("Europe/Berlin")), "Europe/Berlin"),
        (datetime(2026, 7, 1, tzinfo=tz.tzoffset("IST", 19800)), None),
        (datetime(2026, 7, 1, tzinfo=tz.tzutc()), None),
    ],
)
def test_pytz_and_dateutil_zones_keep_wall_time_offset_and_name(value, zone_key):
    received = encode_and_decode(make_dataclass("Holder", [("value", datetime)])(value)).message.value
    assert (received.isoformat(), received.tzname() if value.tzname() else None) == (value.isoformat(), value.tzname())
    assert getattr(received.tzinfo, "key", None) == zone_key


@pytest.mark.parametrize(("app_path", "expected"), [("", "billing.script.Order"), ("script:app", "script.Order")])
def test_script_is_named_after_its_package_or_the_app_path(tmp_path, monkeypatch, app_path, expected):
    (tmp_path / "billing").mkdir()
    (tmp_path / "billing/__init__.py").touch()
    script = SimpleNamespace(__spec__=None, __file__=str(tmp_path / "billing/script.py"))
    monkeypatch.setitem(sys.modules, "__mp_main__", script)
    monkeypatch.setenv("STAMPBUS_APP", app_path)
    assert get_qualified_name(type("Order", (), {"__module__": "__mp_main__"})) == expected
