import subprocess
import sys
import types
from pathlib import Path

import stampbus
import stampbus.testing

ROOT = Path(__file__).parents[2]

USER_FILE = """\
from dataclasses import dataclass
from collections.abc import AsyncIterator
from stampbus import App, DelayStamp, Envelope, HandledStamp, HandlerSet, MessageFailedEvent, Next
from stampbus.testing import Harness

app = App({})

@app.message(name="order")
@dataclass
class Order:
    number: int

@app.handler(priority=1)
def place_order(message: Order) -> int:
    return message.number

@app.middleware
def audit(envelope: Envelope[object], call_next: Next) -> Envelope[object]:
    return call_next(envelope)

handlers = HandlerSet()
app.include_handlers(handlers)

@handlers.register_provider
class Pool:
    size = 1

@app.register_provider(scope="message")
async def open_name(pool: Pool) -> AsyncIterator[str]:
    yield "name"

@handlers.handler(method="handle")
class OrderHandler:
    def __init__(self, pool: Pool) -> None: ...
    def handle(self, message: Order) -> None: ...

@handlers.register_listener
def report_failure(event: MessageFailedEvent, pool: Pool) -> None: ...

@app.register_stamp(name="late", propagate=True)
class LateStamp(DelayStamp): ...

with Harness(app, App({}), overrides={Pool: Pool()}) as harness:
    attempt_count: int = harness.advance_time(5)
    harness.advance_time("5s")  # type error

OrderHandler(Pool()).handle("order")  # type error
Pool().capacity  # type error
app.register_provider(Pool, scope="request")  # type error
report_failure(Order(1), Pool())  # type error
number: int = app.dispatch(Order(1), DelayStamp(5)).message.number
app.dispatch(Order(1), 5000)  # type error
app.dispatch(Order(1)).message.total  # type error
app.dispatch(Order(1)).last(HandledStamp).result  # type error
app.dispatch(Order("1"))  # type error
app.handler(place_order, priority="high")  # type error
place_order("order")  # type error
DelayStamp("5s")  # type error

async def main() -> str:
    return (await app.adispatch(Order(1))).message.number  # type error
"""


def test_all_lists_every_public_name_and_each_is_documented():
    public = {name for name, value in vars(stampbus).items() if not isinstance(value, types.ModuleType)}
    assert {name for name in public if not name.startswith("_")} == set(stampbus.__all__)
    documentation = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    assert [name for name in (*stampbus.__all__, *stampbus.testing.__all__) if name not in documentation] == []


def test_every_error_is_a_stampbus_error():
    errors = [getattr(stampbus, name) for name in stampbus.__all__ if name.endswith("Error")]
    assert len(errors) >= 7
    assert all(issubclass(error, stampbus.StampbusError) for error in errors)


def test_drivers_and_kubernetes_are_not_imported_until_used():
    program = """
import dataclasses, sys, stampbus
dsns = ["redis://localhost", "amqp://localhost", "postgresql://localhost/shop", "sqlite:///bus.db", "in-memory://"]
app = stampbus.App({"transports": {dsn[:4]: dsn for dsn in dsns}, "routing": {"*": "in-m"}})
app.dispatch(dataclasses.make_dataclass("Order", [])())
print(*{name.partition(".")[0] for name in sys.modules})
"""
    loaded = set(subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split())
    lazy_packages = {
        "redis",
        "pika",
        "psycopg",
        "sqlalchemy",
        "kubernetes",
        "kopf",
        "stampbus_operator",
        "opentelemetry",
    }
    assert "stampbus" in loaded
    assert loaded & {*lazy_packages, "typer", "rich", "prometheus_client", "psutil"} == set()


def test_mypy_reports_exactly_the_invalid_calls(tmp_path):
    (tmp_path / "user.py").write_text(USER_FILE)
    # Reading these libraries' types would take most of the time, and no public signature has them.
    skipped = ("sqlalchemy", "opentelemetry", "redis", "pika", "psycopg", "rich", "typer", "prometheus_client")
    sections = "".join(f"[mypy-{name}.*]\nfollow_imports = skip\n" for name in skipped)
    (tmp_path / "mypy.ini").write_text(f"[mypy]\nstrict = True\n{sections}")
    output = subprocess.run([sys.executable, "-m", "mypy", "user.py"], cwd=tmp_path, capture_output=True, text=True)
    error_lines = {int(line.split(":")[1]) for line in output.stdout.splitlines() if ": error:" in line}
    expected_lines = {number for number, line in enumerate(USER_FILE.splitlines(), 1) if line.endswith("# type error")}
    assert error_lines == expected_lines, output.stdout
