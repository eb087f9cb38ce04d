"""The worker's entry point, analogous to wsgi.py. Run `stampbus consume --app orders.worker:app`."""

import os

import django

from orders.bus import app

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "orders.settings")
django.setup()

__all__ = ["app"]
