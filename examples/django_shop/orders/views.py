from django.core.exceptions import ValidationError
from django.db import connection, transaction
from django.http import HttpRequest, JsonResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.http import require_POST

from orders.bus import app
from orders.messages import ConfirmOrder
from orders.models import Order


@require_POST
def place_orders(request: HttpRequest) -> JsonResponse:
    """Create one order per `email`, atomically with their messages."""
    try:
        with transaction.atomic(), app.outbox(connection):
            ids = [place_order(email) for email in request.POST.getlist("email")]
    except ValidationError as error:
        return JsonResponse({"errors": error.messages}, status=400)
    return JsonResponse({"ids": ids}, status=202)


def place_order(email: str) -> int:
    order = Order(email=email)
    order.full_clean()
    order.save()
    app.dispatch(ConfirmOrder(order.pk))
    return order.pk


def show_order(request: HttpRequest, pk: int) -> JsonResponse:
    return JsonResponse({"confirmed": get_object_or_404(Order, pk=pk).confirmed})


urlpatterns = [path("orders", place_orders), path("orders/<int:pk>", show_order)]
