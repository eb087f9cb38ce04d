"""Third-party transports and serializers for tests, and a way to register them as a distribution does."""

import zlib

from stampbus.serialization import Serializer, get_serializer
from stampbus.transports import Driver, NetworkAccess, TransportOptions
from stampbus.transports.memory import MemoryTransport


class CoreOnlyTransport:
    """An in-memory queue with no optional protocol."""

    def __init__(self, spec):
        self.batches = []
        self._queue = MemoryTransport(spec)

    def send(self, messages):
        self.batches.append(messages)
        return self._queue.send(messages)

    def fetch(self, limit, wait):
        return self._queue.fetch(limit, 0)

    def settle(self, deliveries):
        self._queue.settle(deliveries)

    def release(self, deliveries):
        self._queue.release(deliveries)

    def close(self):
        pass


class NetworkOptions(TransportOptions):
    partitions: int = 1
    proxy: str | None = None


CORE_DRIVER = Driver(CoreOnlyTransport, durable=False, max_delay=900, max_batch_size=10)
NETWORK_DRIVER = Driver(CoreOnlyTransport, NetworkOptions, network_access=NetworkAccess(queue_options={"partitions"}))

_NATIVE = get_serializer("native")
ZLIB_SERIALIZER = Serializer(
    lambda frame: zlib.compress(_NATIVE.encode(frame)), lambda payload: _NATIVE.decode(zlib.decompress(payload))
)


def write_distribution(directory, name, group, **entry_points):
    """Write the metadata of an installed distribution. It is visible while `directory` is on `sys.path`."""
    metadata_directory = directory / f"{name}-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    lines = [f"[{group}]", *(f"{key} = {value}" for key, value in entry_points.items())]
    (metadata_directory / "entry_points.txt").write_text("\n".join(lines))
