from typing import Any

from stampbus.envelope import Envelope
from stampbus.middleware import Middleware, Next
from stampbus.stamps import BusNameStamp


def create_bus_name_middleware(name: str) -> Middleware:
    """Return a middleware that stamps the bus name, so that a worker handles the message on the same bus."""
    stamp = BusNameStamp(name)

    def add_stamp(envelope: Envelope[Any], call_next: Next) -> Envelope[Any]:
        return call_next(envelope if envelope.last(BusNameStamp) else envelope.with_stamps(stamp))

    return add_stamp
