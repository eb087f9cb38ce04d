"""How a header records the bus of a dispatch, and which of a worker's buses that selects."""

from stampbus._internal.constants import DEFAULT_BUS
from stampbus.config import Config
from stampbus.serialization.frame import Frame, Header


def record_bus_name(header: Header, bus_name: str, config: Config) -> None:
    """Record `bus_name` if the producer has several buses and no BusNameStamp has set `bus`.

    A producer's default bus goes in `preferred_bus`, because a reader may reject a `bus` that it does not have.
    """
    if "bus" not in header and len(config.buses) > 1:
        if bus_name == config.default_bus:
            header["preferred_bus"] = bus_name
        else:
            header["bus"] = bus_name


def remove_bus_name(frame: Frame) -> Frame:
    """Return a copy for another service, whose buses are unrelated to the producer's."""
    return frame.replace_headers("bus", "preferred_bus")


def select_bus_name(header: Header, config: Config) -> str:
    """Return the bus that handles the message. It is missing from `config.buses` if the choice is ambiguous."""
    if (bus_name := header.get("bus")) is None:
        bus_name = header.get("preferred_bus", config.default_bus)
        return bus_name if bus_name in config.buses else config.default_bus
    if bus_name not in config.buses and (len(config.buses) == 1 or bus_name == DEFAULT_BUS):
        return config.default_bus
    return bus_name
