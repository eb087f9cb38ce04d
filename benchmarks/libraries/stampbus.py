"""stampbus through its public API, with default settings except those that the scenario sets."""

import json
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, fields
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

import pydantic

from benchmarks.harness.handler_counter import SCENARIO, write_event
from benchmarks.libraries import stampbus_handlers
from benchmarks.workload import Order, generate_orders
from stampbus import App, DeduplicateStamp, DelayStamp, Envelope, GroupCompletedStamp, OrderingKeyStamp
from stampbus.telemetry import configure_tracing

_SHOP_DATABASE = "sqlite:///shop.db"
_USES_RELAY = SCENARIO.outbox and SCENARIO.broker != "postgres"


def _create_message_types() -> list[type]:
    if SCENARIO.pydantic:
        hints: dict[str, Any] = {field.name: field.type for field in fields(Order)}
        return [pydantic.create_model("OrderModel", __module__=__name__, **hints)]
    if (type_count := max(SCENARIO.type_count, SCENARIO.transport_count)) > 1:
        return [type(f"Order{number}", (Order,), {}) for number in range(type_count)]
    return [Order]


def _build_config() -> dict[str, Any]:
    if SCENARIO.broker == "none":
        return {}
    dsn = SCENARIO.dsn + ("?queue_type=classic" if SCENARIO.broker == "classic" else "")
    queues = SCENARIO.queues
    transports = {queue: {"dsn": dsn, "options": {"queue_name": queue}, **SCENARIO.transport} for queue in queues}
    routing = {
        f"{message_class.__module__}.{message_class.__name__}": queues[index % len(queues)]
        for index, message_class in enumerate(MESSAGE_CLASSES)
    }
    schedules = {}
    if SCENARIO.batch_size:
        transports[SCENARIO.queue]["batch"] = {"size": SCENARIO.batch_size}
    if _USES_RELAY:
        transports[SCENARIO.queue]["outbox"] = "outbox"
        transports["outbox"] = {"dsn": _SHOP_DATABASE}
    if SCENARIO.scheduled:
        (name,), (order,) = routing, generate_orders(range(1), SCENARIO.size)
        schedules["tick"] = {"message": name, "fields": vars(order), "every": 1, "transport": SCENARIO.queue}
    return {"transports": transports, "routing": routing, "schedules": schedules}


MESSAGE_CLASSES = _create_message_types()
STAMPS = [DelayStamp(SCENARIO.delay_ms)] if SCENARIO.delay_ms else []

# The configuration is a file because reading and watching it is part of a worker's cost.
if not (_config_path := Path("stampbus.yaml")).exists():
    _config_path.write_text(json.dumps(_build_config()))

app = App()
if SCENARIO.transport.get("serializer") == "symfony":
    app.message(Order, name="App\\Message\\Order")
if SCENARIO.has_dependencies:
    app.register_provider(stampbus_handlers.Pool)
    app.register_provider(stampbus_handlers.Repository, scope="message")
    app.register_listener(stampbus_handlers.listen_async if SCENARIO.is_async else stampbus_handlers.listen)
for _message_class in MESSAGE_CLASSES:
    for _handler_index in range(SCENARIO.handler_count):
        app.handler(
            stampbus_handlers.select_handler(),
            handles=None if _message_class is Order else _message_class,
            name=f"{_message_class.__name__}-{_handler_index}",
        )


def _build_message(order: Order) -> object:
    message_class = MESSAGE_CLASSES[order.id % len(MESSAGE_CLASSES)]
    message = order if message_class is Order else message_class(**vars(order))
    if SCENARIO.key_count:
        return Envelope.wrap(message, OrderingKeyStamp(f"key-{order.id % SCENARIO.key_count}"))
    return Envelope.wrap(message, DeduplicateStamp(str(order.id))) if SCENARIO.unique else message


def _dispatch(order: Order) -> None:
    app.dispatch(_build_message(order), *STAMPS)


async def _adispatch(order: Order) -> None:
    await app.adispatch(_build_message(order), *STAMPS)


def _dispatch_many(batch: list[Order]) -> None:
    app.dispatch_many(map(_build_message, batch), *STAMPS)


@dataclass
class GroupFinished:
    pass


def _finish_group(message: GroupFinished, stamp: GroupCompletedStamp) -> None:
    total = sum(app.get_group(stamp.group_id, result_type=int).iterate_results())
    write_event("completed", total=total, timestamp=time.monotonic())


def _submit_jobs(batch: list[Order]) -> None:
    for order in batch:
        app.submit_job(order)


def send_group(orders: list[Order]) -> None:
    app.submit_group(orders, on_complete=GroupFinished())


def run_job(order: Order) -> int:
    return app.submit_job(order, result_type=int).get_result()


def connect() -> None:
    configure_tracing()
    for start in range(0, SCENARIO.delayed_count, 10_000):
        delayed_orders = generate_orders(range(start, min(start + 10_000, SCENARIO.delayed_count)), SCENARIO.size)
        app.dispatch_many(delayed_orders, DelayStamp(timedelta(days=1)))


def _wrap_in_transaction(function: Callable[[Any], None]) -> Callable[[Any], None]:
    import sqlalchemy

    url = _SHOP_DATABASE if _USES_RELAY else SCENARIO.dsn.replace("postgresql:", "postgresql+psycopg:")
    engine = sqlalchemy.create_engine(url)

    def call_in_transaction(messages: Any) -> None:
        with engine.begin() as connection, app.outbox(connection):
            function(messages)

    return call_in_transaction


def run(producer: Coroutine[Any, Any, None]) -> None:
    import_module("uvloop" if SCENARIO.uvloop else "asyncio").run(producer)


send = _adispatch if SCENARIO.is_async else _dispatch
send_many, disconnect = _dispatch_many, app.close
if SCENARIO.outbox:
    send, send_many = _wrap_in_transaction(send), _wrap_in_transaction(send_many)
if SCENARIO.stores_results:
    send, send_many = app.submit_job, _submit_jobs
    app.handler(_finish_group)
