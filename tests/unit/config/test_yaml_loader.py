"""Scalars, tags and aliases in the configuration file."""

import json
from dataclasses import make_dataclass
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

import pytest
from pydantic_core import to_json

from stampbus import ConfigError
from stampbus.config import resolve_config
from stampbus.config.yaml_loader import parse_yaml
from stampbus.serialization.schema import get_schema


def load_config(text):
    return resolve_config(parse_yaml(text.encode()))


@pytest.mark.parametrize(
    ("text", "field_type", "expected"),
    [
        ("010", int, 10),
        ("09", int, 9),
        ("01234", str, "01234"),
        ("1_000", int, 1000),
        ("0x1F", int, 31),
        ("1e3", float, 1000.0),
        ("0.50", Any, 0.5),
        ("7", Any, 7),
        ("true", Any, True),
        ("~", Any, None),
        ("17:30", time, time(17, 30)),
        ("17:30:15.5", time, time(17, 30, 15, 500_000)),
        ("16:9", str, "16:9"),
        ("NO", str, "NO"),
        ("on", str, "on"),
        ("=", str, "="),
        ("yes", bool, True),
        ("Off", bool, False),
        ("2027-01-02", date, date(2027, 1, 2)),
        ("2027-13-01", str, "2027-13-01"),
        ("2027-01-02 10:00:00Z", datetime, datetime(2027, 1, 2, 10, tzinfo=UTC)),
        ("1234567890.123456789012", Decimal, Decimal("1234567890.123456789012")),
        ("3.14159265358979323846", float, 3.141592653589793),
        ("!!str 12", str, "12"),
        ("{on: 1, 010: 2, null: 3}", dict[str, int], {"on": 1, "010": 2, "null": 3}),
        ("{1: a}", dict[int, str], {1: "a"}),
    ],
)
def test_schedule_field_is_converted_by_declared_type(text, field_type, expected):
    config = load_config(
        f"transports: {{a: 'in-memory://'}}\nschedules:\n s:\n  message: m\n  every: 1\n  fields:\n   value: {text}"
    )
    schema = get_schema(make_dataclass("Message", [("value", field_type)]))
    value = schema.load(to_json(config.schedules["s"].fields)).value
    assert (value, type(value)) == (expected, type(expected))


def test_settings_are_converted_by_their_declared_type():
    config = load_config("""
        buses: {main: {default_middleware: off, allow_no_handlers: Yes}}
        transports:
          no: {dsn: 'in-memory://', retry_strategy: {max_retries: 010, delay: 60_000}, options: {auto_setup: no}}
          1.10: {dsn: 'in-memory://', options: {queue_name: 2027-01-01}}
        routing: {'*': [no, 1.10]}
    """)
    bus, transport = config.buses["main"], config.transports["no"]
    assert (bus.default_middleware.enabled, bus.allow_no_handlers) == (False, True)
    assert (transport.retry.max_retries, transport.retry.delay, transport.spec.options.auto_setup) == (10, 60000, False)
    assert config.routing == {"*": ("no", "1.10")}
    assert config.transports["1.10"].spec.options.queue_name == "2027-01-01"


@pytest.mark.parametrize("text", ["1.10", "007", "2027_01", "0x10", "12:30", "2027-01-01", "1e10", "+1", "off"])
def test_revision_keeps_source_text(text):
    assert load_config(f"revision: {text}").revision == text


def test_merge_keys_may_be_overridden_at_any_depth():
    text = b"a: {b: &b {<<: {x: 1, y: 1}, x: 2}}\nc: {<<: *b, y: 3}"
    assert json.dumps(parse_yaml(text)) == '{"a": {"b": {"x": 2, "y": 1}}, "c": {"x": 2, "y": 3}}'


def build_nested_definitions(first, template, depth):
    lines = [f"  p0: &p0 {first}"]
    lines += [f"  p{index + 1}: &p{index + 1} {template.replace('@', f'p{index}')}" for index in range(depth)]
    return "\n".join([f"revision: '%p{depth}%'", "parameters:", *lines])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("transports: {a: {dsn: 'in-memory://', retry_strategy: {delay: 1:30}}}", r"delay: .*valid number"),
        ("transports: {a: {dsn: 'in-memory://', retry_strategy: {max_retries: yes}}}", "max_retries: .*integer"),
        ("transports: {a: {dsn: 'in-memory://', options: {timeout: true}}}", "timeout must be a number"),
        ("buses: {a: {allow_no_handlers: !!bool maybe}}", "allow_no_handlers: .*boolean"),
        ("revision: !!int abc", "line 1: not a valid number"),
        ("revision: !!float ''", "line 1: not a valid number"),
        ("revision: !!binary aGk=", "line 1: the tag !!binary is not supported"),
        ("revision: !!map a", "line 1: the tag !!map needs a mapping"),
        ("revision: !php/const App\\Version::ID", "the tag !php/const is not supported"),
        ("routing: {!php/const App\\Order::NAME: []}", "the tag !php/const is not supported"),
        ("revision: {{ version }}", "line 1: a key must be a string"),
        ('routing: {"App\\Message": []}', "single quotes"),
        ('revision: "\\UFFFFFFFF"', "out of range"),
        pytest.param("revision: " + "9" * 5000, "not a valid number", id="long integer"),
        pytest.param("a: " + "[" * 2000, "nested too deeply", id="deep nesting"),
        pytest.param(build_nested_definitions("{a: 1}", "{<<: [*@, *@, *@]}", 30), "500,000 values", id="merge keys"),
        pytest.param(build_nested_definitions("x" * 9000, "[*@, *@, *@]", 8), "characters", id="aliases"),
        pytest.param(build_nested_definitions("x" * 9000, "'%@%%@%'", 30), "expands to more", id="parameters"),
        pytest.param(build_nested_definitions("x", "'%@%'", 500), "nested too deeply", id="parameter chain"),
    ],
)
def test_invalid_yaml_is_rejected_with_its_cause(text, reason):
    with pytest.raises(ConfigError, match=reason):
        load_config(text)
