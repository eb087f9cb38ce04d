"""Billing's own classes for the shop's events. They are matched by wire name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OrderCompleted:
    __message_name__ = "shop.events.ReceiptSent"

    order_id: int
