from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field, make_dataclass
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from operator import methodcaller
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, RootModel, SecretStr
from pydantic.alias_generators import to_camel

from stampbus import EncodeError
from stampbus.testing import Harness
from tests.support.apps.simple import browse_frames, create_queued_app

T = TypeVar("T")
seeded_settings = settings(
    max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)


class Colour(enum.Enum):
    RED = "red"
    ONE = 1


class NonJsonEnum(enum.Enum):
    PAIR = (1, 2)
    RATE = Decimal("0.19")
    RAW = b"\xff"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    tag: bytes


@dataclass(frozen=True, slots=True)
class Line:
    price: Decimal
    blob: bytes


class Cat(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    kind: Literal["cat"] = "cat"
    photo: bytes


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    photo: bytes


@dataclass
class Tree:
    value: bytes
    children: list[Tree]


class Chain(BaseModel):
    line: Line
    rest: Chain | None = None


@dataclass
class Box(Generic[T]):
    item: T


class Page(BaseModel, Generic[T]):
    items: list[T]


class Aliased(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)
    order_id: UUID
    chosen: int = Field(validation_alias=AliasChoices("a", "b"))
    deep: int = Field(validation_alias=AliasPath("nest", 0))
    outward: bytes = Field(alias="inward", serialization_alias="OUT")


clear_fold = methodcaller("replace", fold=0)  # Without a zone, fold has no effect, and == ignores it.
offsets = st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes)))
decimals = st.decimals(allow_nan=False, allow_infinity=False)
lines = st.builds(Line, decimals, st.binary())
pets = st.builds(Cat, photo=st.binary()) | st.builds(Dog, photo=st.binary())
FIELDS = {
    "uuid": (UUID, st.uuids()),
    "decimal": (Decimal, decimals),
    "aware": (datetime, st.datetimes(datetime(2, 1, 1), datetime(9998, 1, 1), timezones=offsets)),
    "dates": (
        tuple[datetime, date, time, timedelta],
        st.tuples(st.datetimes().map(clear_fold), st.dates(), st.times().map(clear_fold), st.timedeltas()),
    ),
    "enums": (
        tuple[Colour, NonJsonEnum, NonJsonEnum, Access],
        st.tuples(*map(st.sampled_from, (Colour, NonJsonEnum, NonJsonEnum, Access))),
    ),
    "bytes": (bytes, st.binary()),
    "plain": (tuple[str, int, float, bool], st.tuples(st.text(), st.integers(), st.floats(), st.booleans())),
    "nesting": (dict[UUID, list[Line]], st.dictionaries(st.uuids(), st.lists(lines, max_size=2), max_size=2)),
    "bytes as keys": (dict[bytes, Point], st.dictionaries(st.binary(), st.builds(Point, st.integers(), st.binary()))),
    "union": (int | Line | Cat | Dog | None, st.integers() | lines | pets | st.none()),
    "tagged union": (Annotated[Cat | Dog, Field(discriminator="kind")], pets),
    "generics": (
        tuple[Box[Line], Page[bytes]],
        st.tuples(st.builds(Box, lines), st.builds(Page[bytes], items=st.lists(st.binary()))),
    ),
    "recursive dataclass": (
        Tree,
        st.recursive(st.builds(Tree, st.binary(), st.just([])), lambda t: st.builds(Tree, st.binary(), st.lists(t))),
    ),
    "recursive model": (Chain, st.builds(Chain, line=lines, rest=st.builds(Chain, line=lines, rest=st.none()))),
    "aliases": (
        Aliased,
        st.fixed_dictionaries(
            {"orderId": st.uuids(), "b": st.integers(), "nest": st.tuples(st.integers()), "inward": st.binary()}
        ).map(Aliased.model_validate),
    ),
}
CLASS_FACTORIES = {
    "dataclass": lambda hint: make_dataclass("Holder", [("value", hint)]),
    "model": lambda hint: pydantic.create_model("Holder", value=(hint, ...)),
    "pydantic dataclass": lambda hint: pydantic.dataclasses.dataclass(make_dataclass("Holder", [("value", hint)])),
}


def send_and_receive(message):
    app, received = create_queued_app(buses={"bus": {"middleware": ["validation"]}}), []
    app.handler(lambda message: received.append(message), handles=type(message))
    with Harness(app) as harness:
        app.dispatch(message)
        harness.drain()
    (received_message,) = received
    return received_message


@pytest.mark.parametrize("class_style", CLASS_FACTORIES)
@pytest.mark.parametrize("name", FIELDS)
def test_field_round_trips_with_declared_type(name, class_style):
    hint, values = FIELDS[name]
    message_class = CLASS_FACTORIES[class_style](hint)

    @seeded_settings
    @given(values)
    def check_value(value):
        sent = message_class(value=value)
        received = send_and_receive(sent)
        if name == "aware":
            assert (received.value, received.value.utcoffset()) == (value, value.utcoffset())
        else:
            assert repr(received) == repr(sent)  # Stricter than ==, which equates 1 with 1.0 and 1.5 with 1.50.

    check_value()


@dataclass
class GeneratedId:
    id: UUID = field(default_factory=uuid4, init=False)


class SchemaLikeModel(BaseModel):
    type: str = "model"
    default: dict[str, str] = {"type": "model"}


@pytest.mark.parametrize(
    "message",
    [
        SchemaLikeModel(),
        Tree(b"\xff", [Tree(b"", [])]),
        Page[UUID](items=[uuid4()]),
        RootModel[list[bytes]]([b"\xff"]),
        GeneratedId(),
    ],
    ids=lambda message: type(message).__name__,
)
def test_recursive_generic_and_root_classes_round_trip(message):
    assert send_and_receive(message) == message


def test_ambiguous_datetime_keeps_timestamp():
    ambiguous_time = datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))
    assert (
        send_and_receive(CLASS_FACTORIES["dataclass"](datetime)(ambiguous_time)).value.timestamp()
        == ambiguous_time.timestamp()
    )


def test_nan_and_infinity_round_trip():
    nan, infinity = send_and_receive(CLASS_FACTORIES["model"](list[float])(value=[math.nan, -math.inf])).value
    assert math.isnan(nan)
    assert infinity == -math.inf


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (int, "seven"),
        (int, "7"),
        (str, None),
        (str, "\ud800"),
        (Any, object()),
        (dict[str, Any], {"id": uuid4()}),
        (dict, {1: 2}),
        (str | bytes, b"\xff"),
        (date, datetime(2025, 1, 1)),
        (SecretStr, SecretStr("hunter2")),
        (Dog, Cat(photo=b"")),
        (Box, Box(Line(Decimal(1), b""))),
    ],
)
@pytest.mark.parametrize("compare", [True, False])
def test_lossy_value_raises_encode_error_naming_field(hint, value, compare):
    app = create_queued_app()
    with pytest.raises(EncodeError, match="invalid"):
        app.dispatch(make_dataclass("Bad", [("valid", int), ("invalid", hint, field(compare=compare))])(1, value))
    assert browse_frames(app) == []


def test_custom_eq_does_not_hide_changed_field():
    @dataclass
    class Entity:
        id: int
        invalid: Any

        def __eq__(self, other):
            return self.id == other.id

    with pytest.raises(EncodeError, match="invalid is UUID, but would arrive as str"):
        create_queued_app().dispatch(Entity(1, uuid4()))


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ({"number": 1}, "neither a dataclass nor a pydantic model"),
        (make_dataclass("Vague", [("value", "Missing")])(1), "Vague cannot be read.*Missing"),
        (Tree(bytes(7 << 20), []), "over the limit of 8 MiB"),
    ],
    ids=["dict", "unknown annotation", "too large"],
)
def test_unsupported_message_raises_encode_error(message, reason):
    with pytest.raises(EncodeError, match=reason):
        create_queued_app().dispatch(message)
