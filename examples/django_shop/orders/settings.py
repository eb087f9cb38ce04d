from secrets import token_urlsafe

SECRET_KEY = token_urlsafe()  # Nothing here is signed.
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
INSTALLED_APPS = ["orders"]
ROOT_URLCONF = "orders.views"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": "orders.db",
        # A transaction that reads and then writes would fail if a worker had written in between.
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
        # Without these, the worker reconnects for each message.
        "CONN_MAX_AGE": 600,
        "CONN_HEALTH_CHECKS": True,
    }
}
