"""Sends transfers that workers handle under the inbox, and checks their effects in an SQLite file."""

from contextlib import suppress
from typing import NamedTuple

from stampbus import App, BusNameStamp, TransportError
from tests.support.databases import SqlAlchemyDatabase
from tests.support.ledger import INBOX_MIDDLEWARE, Transfer, count_ledger
from tests.support.polling import wait_until
from tests.support.worker_harness import TIMEOUT_SECONDS


class LedgerResult(NamedTuple):
    transfers: int
    skipped: int
    """Deliveries that the inbox recognized as repeats."""
    lost_transfers: int
    repeated_effects: int
    lost_follow_ups: int
    orphans: int

    @property
    def is_successful(self):
        return self.transfers > 0 and not any(self[2:])


def open_ledger_database(directory):
    # A frozen worker may hold the write lock.
    return SqlAlchemyDatabase(f"sqlite:///{directory}/ledger.db", connect_args={"timeout": TIMEOUT_SECONDS})


class Ledger:
    def __init__(self, harness):
        """Add the bus `ledger` to the configuration of `harness`, which has no workers yet."""
        self._harness = harness
        self._database = open_ledger_database(harness.directory)
        self._database.create_schema()
        self._confirmed_numbers = set()
        ledger_bus = {"middleware": ["record_skip", *INBOX_MIDDLEWARE["middleware"]]}
        harness.config |= {"default_bus": "default", "buses": {"default": None, "ledger": ledger_bus}}
        harness.save_config()
        producer_config = harness.config | {"buses": {"default": None}}
        harness.app = App(producer_config)

    def try_to_send(self, count):
        transfers = [self._harness.create_message(Transfer) for _ in range(count)]
        with suppress(TransportError):
            self._harness.app.dispatch_many(transfers, BusNameStamp("ledger"))
            self._confirmed_numbers.update(transfer.number for transfer in transfers)

    def wait_until_complete(self):
        """Return when nothing is missing, or when no effect has committed for TIMEOUT_SECONDS."""
        with suppress(TimeoutError):
            while (result := self.count_effects()).lost_transfers or result.lost_follow_ups:
                self._wait_for_change(result)

    def count_effects(self):
        counts = count_ledger(self._database)
        committed = {
            number for (number,) in self._database.execute("SELECT number FROM effects WHERE kind = 'transfer'")
        }
        skipped_count = self._harness.event_log.get_counts("skipped").total()
        return LedgerResult(counts.transfers, skipped_count, len(self._confirmed_numbers - committed), *counts[1:])

    def _wait_for_change(self, previous_result):
        def has_changed():
            self._harness.replace_killed_workers()
            return self.count_effects() != previous_result

        wait_until(has_changed, TIMEOUT_SECONDS, interval=0.2, error=TimeoutError)
