"""A module with postponed annotations and its own Order class."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from stampbus import Envelope

if TYPE_CHECKING:
    from logging import Logger


@dataclass
class Order:
    pass


def handle(message: Order, envelope: Envelope[Order], log: Logger | None = None) -> Logger:
    return envelope.message
