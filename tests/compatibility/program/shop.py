"""An application that uses only the public API, so that every version of stampbus can run it.

The fixtures store the names of this module, its stamp and its handlers. Handlers append events to `events.jsonl`.
With SHOP_INJECT_FAULTS set, a message's label selects a fault. `shop_producer.py` dispatches the messages.
"""

import json
import os
import time
from dataclasses import dataclass, fields
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from uuid import UUID

from pydantic import BaseModel, Field

import stampbus
from stampbus import App, Envelope, Stamp

INJECT_FAULTS = bool(os.environ.get("SHOP_INJECT_FAULTS"))
BUILT_IN_STAMP_FIELDS = {
    "BusNameStamp": ["bus_name"],
    "CorrelationStamp": ["id"],
    "DeduplicateStamp": ["key"],
    "DuplicateStamp": ["original_id"],
    "ErrorDetailsStamp": ["exception_class", "exception_message"],
    "MessageIdStamp": ["id"],
    "ReceivedStamp": ["transport_name"],
    "RedeliveryStamp": ["retry_count"],
    "ScheduledStamp": ["schedule", "tick"],
    "SentStamp": ["transport_name"],
    "SentToFailureTransportStamp": ["original_receiver_name"],
    "ValidationStamp": ["groups"],
}

app = App()


@dataclass(frozen=True)
class TenantStamp(Stamp):
    tenant: str
    quota: Decimal


class Status(Enum):
    PAID = "paid"


class Address(BaseModel):
    postal_code: str = Field(alias="zip")
    country: str = "DE"


@dataclass(frozen=True)
class OrderLine:
    sku: str
    quantity: int


@app.message(name="shop.order")
@dataclass(frozen=True)
class Order:
    label: str
    note: str
    serial_number: int
    total: Decimal
    weight: float
    limit: float
    is_gift: bool
    coupon: str | None
    reference: int | str
    customer_id: UUID
    paid_at: datetime
    delivery_date: date
    warranty: timedelta
    signature: bytes
    status: Status
    address: Address
    lines: list[OrderLine]
    position: tuple[int, str]
    tags: frozenset[str]
    stock: dict[int, int]


@app.message(name=r"App\Message\Invoice")
@dataclass(frozen=True)
class Invoice:
    label: str
    order_id: int
    total: Decimal
    paid_at: datetime
    lines: list[OrderLine]


@dataclass(frozen=True)
class Report:
    """Has the default wire name, `shop.Report`."""

    label: str


def build_message(label):
    if label == "scheduled":
        return Report(label)
    paid_at = datetime(2026, 3, 4, 5, 6, 7, tzinfo=UTC)
    if label.startswith("symfony-"):
        return Invoice(label, 7, Decimal("9.50"), paid_at, [OrderLine("A-1", 2)])
    return Order(
        label=label,
        note='Grüße, 世界 🚌\n"quoted" \\ \x00',
        serial_number=2**70 + 1,
        total=Decimal("9.50"),
        weight=0.1,
        limit=float("inf"),
        is_gift=True,
        coupon=None,
        reference="7",
        customer_id=UUID("12345678-1234-5678-1234-567812345678"),
        paid_at=paid_at.replace(microsecond=890123),
        delivery_date=date(2026, 3, 9),
        warranty=timedelta(days=730, seconds=1),
        signature=b"\x00\xfb\xff\xfe",
        status=Status.PAID,
        address=Address(zip="01067"),
        lines=[OrderLine("A-1", 2), OrderLine("B-2", 1)],
        position=(3, "left"),
        tags=frozenset({"fragile", "express"}),
        stock={1: 10, 2: 0},
    )


def build_stamps(label):
    return [
        stampbus.MessageIdStamp(f"id-{label}"),
        stampbus.CorrelationStamp(f"correlation-{label}"),
        stampbus.ValidationStamp(["checkout", "export"]),
        TenantStamp("first", Decimal("1.10")),
        TenantStamp("zweiter Mandant ü", Decimal("2.20")),
    ]


def serialize_stamps(envelope):
    """Return the field values of the last stamp of each built-in class, and those of every TenantStamp."""
    stamps = {"TenantStamp": [[stamp.tenant, repr(stamp.quota)] for stamp in envelope.all(TenantStamp)]}
    for class_name, field_names in BUILT_IN_STAMP_FIELDS.items():
        if stamp := envelope.last(getattr(stampbus, class_name)):
            stamps[class_name] = [getattr(stamp, field_name) for field_name in field_names]
    return stamps


def find_changed_fields(message):
    expected = build_message(message.label)
    values = {field.name: (getattr(message, field.name), getattr(expected, field.name)) for field in fields(expected)}
    return {name: repr(pair[0]) for name, pair in values.items() if pair[0] != pair[1] or len({*map(type, pair)}) > 1}


def append_event(handler_name, envelope):
    event = {
        "handler": handler_name,
        "label": envelope.message.label,
        "package_path": stampbus.__file__,
        "timestamp": time.time(),
        "changed_fields": find_changed_fields(envelope.message),
        "stamps": serialize_stamps(envelope),
    }
    with open("events.jsonl", "a") as events_file:
        events_file.write(json.dumps(event, default=datetime.timestamp) + "\n")


@app.middleware
def reject_deferred(envelope, call_next):
    if INJECT_FAULTS and envelope.message.label.startswith("deferred"):
        raise RuntimeError("injected dispatch error")
    return call_next(envelope)


@app.handler(priority=1)
def reserve_stock(message: Order | Invoice | Report, envelope: Envelope) -> None:
    """Always succeeds, so a retry must skip it."""
    append_event("reserve_stock", envelope)


@app.handler
def charge_card(message: Order | Invoice | Report, envelope: Envelope) -> None:
    if INJECT_FAULTS and message.label.endswith("retried"):
        raise RuntimeError("injected error: Zahlung abgelehnt ü")
    if INJECT_FAULTS and message.label.endswith("failed"):
        raise stampbus.UnrecoverableError("injected final error")
    if INJECT_FAULTS and message.label == "suspect":
        os._exit(9)
    if message.label == "parent":
        for label, stamps in {"deferred": [], "deferred-rerouted": [stampbus.TransportNamesStamp("relayed")]}.items():
            app.dispatch(build_message(label), *build_stamps(label), *stamps, stampbus.DispatchAfterCurrentBusStamp())
    append_event("charge_card", envelope)
