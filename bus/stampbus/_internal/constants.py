"""The default bus's name, and the limits past which `dispatch` rejects a message and a worker fails it."""

DEFAULT_BUS = "messenger.bus.default"

MAX_MESSAGE_BYTES = 8 * 1024 * 1024
MAX_DELAY_SECONDS = 366 * 24 * 3600

MAX_RECEIVED_BYTES = MAX_MESSAGE_BYTES + 128 * 1024
"""A retry adds its attempts and error to a message, and that must not take it over the limit."""
