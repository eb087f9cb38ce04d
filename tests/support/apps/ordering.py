"""An app with two handlers for one message. The second fails once."""

from dataclasses import dataclass

from sqlalchemy import create_engine
from sqlalchemy.orm import sessionmaker

from stampbus import App, DispatchAfterCurrentBusStamp, Envelope, TransportNamesStamp
from stampbus.retry import get_retry_count
from tests.support.apps.workload import Quick, handle_quick
from tests.support.event_log import record_event

FOLLOW_UP_OFFSET = 1_000_000

app = App(session_factory=sessionmaker(create_engine("sqlite://")))
app.handler(handle_quick)


@dataclass(frozen=True)
class Order:
    number: int
    follow_up_transport: str = "work"


@app.handler(priority=1)
def handle_first(order: Order, envelope: Envelope):
    record_event("first", envelope)
    follow_up = Quick(order.number + FOLLOW_UP_OFFSET)
    app.dispatch(follow_up, DispatchAfterCurrentBusStamp(), TransportNamesStamp([order.follow_up_transport]))


@app.handler
def handle_second(order: Order, envelope: Envelope):
    record_event("second", envelope)
    if not get_retry_count(envelope):
        raise ValueError("transient error")
    record_event("done", envelope)
