"""Handlers under the inbox that record each effect in a database, and the check of that ledger."""

from dataclasses import dataclass
from typing import NamedTuple

from stampbus import DispatchAfterCurrentBusStamp, TransportNamesStamp

FOLLOW_UP_KINDS = ("immediate", "deferred", "unrouted")
INBOX_MIDDLEWARE = {"middleware": ["transaction", "inbox"]}


@dataclass(frozen=True)
class Transfer:
    number: int


@dataclass(frozen=True)
class FollowUp:
    number: int
    kind: str


class LedgerCounts(NamedTuple):
    transfers: int
    """Those whose effect has committed."""
    repeated_effects: int = 0
    lost_follow_ups: int = 0
    orphans: int = 0
    """Follow-ups of a transfer that has not committed."""


def register_ledger_handlers(app, bus, database):
    """Each transfer dispatches one follow-up of each kind on `bus`."""

    @app.handler
    def handle_transfer(transfer: Transfer):
        database.record_effect("transfer", transfer.number)
        bus.dispatch(FollowUp(transfer.number, "immediate"))
        bus.dispatch(FollowUp(transfer.number, "deferred"), DispatchAfterCurrentBusStamp())
        bus.dispatch(FollowUp(transfer.number, "unrouted"), DispatchAfterCurrentBusStamp(), TransportNamesStamp([]))

    @app.handler
    def handle_follow_up(follow_up: FollowUp):
        database.record_effect(follow_up.kind, follow_up.number)


def count_ledger(database):
    effects = database.count_effects()
    numbers = {number for kind, number in effects if kind == "transfer"}
    return LedgerCounts(
        transfers=len(numbers),
        repeated_effects=effects.total() - len(effects),
        lost_follow_ups=sum((kind, number) not in effects for number in numbers for kind in FOLLOW_UP_KINDS),
        orphans=sum(number not in numbers for _, number in effects),
    )
