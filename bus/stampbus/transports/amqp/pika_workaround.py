"""The only use of a private pika method. pyproject.toml caps pika at the tested minor version for it.

If a message's headers nest more than 32 levels, pika rejects the delivery without requeueing it, which deletes the
message, and `basic_get` raises on it. No public hook receives the body.
"""

from pika import SelectConnection, frame


class LenientConnection(SelectConnection):
    """Delivers a message whose properties pika cannot decode, with empty properties."""

    def _deliver_frame_to_channel(self, value: frame.Frame) -> None:
        if type(value) is frame.Header:
            value.decode_error = None
        SelectConnection._deliver_frame_to_channel(self, value)
