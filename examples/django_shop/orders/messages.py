from dataclasses import dataclass


@dataclass(frozen=True)
class ConfirmOrder:
    order_id: int
