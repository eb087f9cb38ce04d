"""The billed orders, in an SQLite file."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from pydantic_settings import BaseSettings, SettingsConfigDict


class LedgerSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="BILLING_")

    ledger_path: Path = Path("billing.db")


@dataclass(frozen=True)
class Ledger:
    connection: sqlite3.Connection

    def record_order(self, order_id: int) -> None:
        """Idempotent, because a message can be delivered twice."""
        self.connection.execute("INSERT OR IGNORE INTO billed_orders VALUES (?)", [order_id])


def open_ledger(settings: LedgerSettings) -> Iterator[Ledger]:
    with closing(sqlite3.connect(settings.ledger_path, isolation_level=None, check_same_thread=False)) as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS billed_orders (order_id INTEGER PRIMARY KEY)")
        yield Ledger(connection)
