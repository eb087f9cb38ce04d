"""The app of the soak's workers: the handlers of the fault tests, and the ledger's on a bus with the inbox."""

from pathlib import Path

from stampbus import AlreadyHandledStamp, App, Envelope, ReceivedStamp
from tests.soak.ledger import open_ledger_database
from tests.soak.publications import Announcement
from tests.support.apps import workload
from tests.support.event_log import record_event
from tests.support.ledger import register_ledger_handlers

database = open_ledger_database(Path.cwd())
app = App(session_factory=database.session_factory)
register_ledger_handlers(app, app.bus("ledger"), database)
for name, function in vars(workload).items():
    if name.startswith("handle_"):
        app.handler(function)


@app.handler
def record_announcement(message: Announcement, envelope: Envelope, received: ReceivedStamp):
    record_event(received.transport_name, envelope)


@app.middleware
def record_skip(envelope, call_next):
    if (result := call_next(envelope)).last(AlreadyHandledStamp):
        record_event("skipped", result)
    return result
