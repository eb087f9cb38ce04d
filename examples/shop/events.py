"""The shop's events."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReceiptSent:
    order_id: int
