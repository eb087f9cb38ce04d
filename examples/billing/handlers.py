import logging

from billing.events import OrderCompleted
from billing.ledger import Ledger
from stampbus import HandlerSet

handlers = HandlerSet()
logger = logging.getLogger("billing")


@handlers.handler
def bill_order(event: OrderCompleted, ledger: Ledger) -> None:
    ledger.record_order(event.order_id)
    logger.info("Billed order %s", event.order_id)
