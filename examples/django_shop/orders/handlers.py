from orders.bus import app
from orders.messages import ConfirmOrder
from orders.models import Order


@app.handler
def confirm_order(message: ConfirmOrder) -> None:
    order = Order.objects.get(pk=message.order_id)
    order.confirmed = True
    order.save()
