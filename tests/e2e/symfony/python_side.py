"""The Python counterpart of the application in php/. It writes its files to the working directory."""

import json
import time
from dataclasses import dataclass
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path

from stampbus import App, CorrelationStamp, Envelope, RedeliveryStamp


@dataclass(frozen=True)
class Address:
    postal_code: str


@dataclass(frozen=True)
class PlaceOrder:
    order_id: int
    customer_note: str
    total_price: Decimal
    placed_at: datetime
    deliver_on: date
    shipping_address: Address
    counts_by_sku: dict[str, int]
    gift_options: dict[str, str]
    coupon_code: str | None = None


@dataclass(frozen=True)
class Ping:
    pass


@dataclass(frozen=True)
class Charge:
    order_id: int


ORDER = PlaceOrder(
    order_id=7,
    customer_note='žluťoučký / "kůň" 🐎',
    total_price=Decimal("19.90"),
    placed_at=datetime(2030, 3, 4, 5, 6, 7, tzinfo=timezone(timedelta(hours=2))),
    deliver_on=date(2030, 3, 9),
    shipping_address=Address("110 00"),
    counts_by_sku={"red_hat": 1, "blueHat": 2},
    gift_options={},
)


def log_call(handler, envelope, **details):
    retries = envelope.last(RedeliveryStamp)
    entry = {"side": "python", "handler": handler, "at": time.time(), "retries": retries.retry_count if retries else 0}
    with open("calls.log", "a") as call_log:
        print(json.dumps(entry | details | {"correlation_id": envelope.last(CorrelationStamp).id}), file=call_log)


def handle_order(message: PlaceOrder, envelope: Envelope):
    log_call("order", envelope, as_expected=message == ORDER, got=repr(message))


def handle_ping(message: Ping, envelope: Envelope):
    log_call("ping", envelope)


def audit_charge(message: Charge, envelope: Envelope):
    log_call("audit", envelope)


def handle_charge(message: Charge, envelope: Envelope):
    log_call("charge", envelope)
    if not Path("repaired").exists():
        raise RuntimeError("Python was declined")


def create_app(config=None):
    app = App(config)
    for message_class in (PlaceOrder, Ping, Charge):
        app.message(message_class, name=f"App\\Message\\{message_class.__name__}")
    for handler in (handle_order, handle_ping, audit_charge, handle_charge):
        app.handler(handler)
    return app


app = create_app()
