"""The shop's commands."""

from dataclasses import dataclass
from decimal import Decimal


@dataclass(frozen=True)
class PlaceOrder:
    order_id: int
    email: str
    total: Decimal


@dataclass(frozen=True)
class SendReceipt:
    order_id: int
    email: str
    total: Decimal
