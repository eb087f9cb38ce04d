import logging

from shop.events import ReceiptSent
from shop.mail import MailboxFull, Mailer
from shop.messages import PlaceOrder, SendReceipt
from stampbus import Bus, DispatchAfterCurrentBusStamp, HandlerSet, RedeliveryStamp, UnrecoverableError

handlers = HandlerSet()
logger = logging.getLogger("shop")


@handlers.handler
def place_order(order: PlaceOrder, bus: Bus) -> None:
    logger.info("Placed order %s", order.order_id)
    bus.dispatch(SendReceipt(order.order_id, order.email, order.total), DispatchAfterCurrentBusStamp())


@handlers.handler
def send_receipt(receipt: SendReceipt, mailer: Mailer, bus: Bus, redelivery: RedeliveryStamp | None) -> None:
    subject = f"Receipt for order {receipt.order_id}, {receipt.total} EUR"
    try:
        mailer.send(receipt.email, subject, attempt=redelivery.retry_count + 1 if redelivery else 1)
    except MailboxFull as error:
        raise UnrecoverableError(str(error)) from error
    bus.dispatch(ReceiptSent(receipt.order_id))


@handlers.handler
async def close_order(event: ReceiptSent) -> None:
    logger.info("Closed order %s", event.order_id)
