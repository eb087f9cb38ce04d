from importlib import import_module

from django.apps import AppConfig


class OrdersConfig(AppConfig):
    name = "orders"

    def ready(self) -> None:
        """Registers the handlers, once their models can be imported."""
        import_module("orders.handlers")
