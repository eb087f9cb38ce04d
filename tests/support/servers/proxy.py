"""A TCP proxy on loopback that injects network faults between a client and a test server."""

import asyncio
import threading
from contextlib import suppress

from tests.support.servers.ports import find_free_port, get_address


class Proxy:
    """`with Proxy(server) as proxy:`, then connect to `proxy.dsn`."""

    def __init__(self, server):
        self.host = "127.0.0.1"
        self.port = find_free_port()
        self.address = get_address(self.host, self.port)
        self.dsn = server.dsn.replace(server.address, self.address)
        self._target = (server.host, server.port)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self.round_trip_count = 0
        """How often a server has sent data after its client."""
        self._listener = None
        self._connection_tasks = set()
        self._requests_enabled = asyncio.Event()
        self._replies_enabled = asyncio.Event()

    @property
    def connections(self):
        return len(self._connection_tasks)

    def drop_connections(self):
        """Abort every open connection. New connections are accepted."""
        self._run(self._drop_connections())

    def refuse_connections(self):
        """Abort every open connection, and refuse new ones until `recover`."""
        self._run(self._refuse_connections())

    def pause_forwarding(self, *, replies_only=False):
        """Keep connections open and accept new ones, but forward no data (or no replies) until `recover`."""
        self._run(self._pause_forwarding(replies_only))

    def recover(self):
        self._run(self._recover())

    def __enter__(self):
        self._thread.start()
        self.recover()
        return self

    def __exit__(self, *_):
        self.refuse_connections()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _drop_connections(self):
        tasks = list(self._connection_tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _refuse_connections(self):
        if self._listener:
            self._listener.close()
            self._listener = None
        await self._drop_connections()

    async def _pause_forwarding(self, replies_only):
        self._replies_enabled.clear()
        if not replies_only:
            self._requests_enabled.clear()

    async def _recover(self):
        self._listener = self._listener or await asyncio.start_server(self._accept, self.host, self.port)
        self._requests_enabled.set()
        self._replies_enabled.set()

    def _accept(self, client_reader, client_writer):
        task = self._loop.create_task(self._relay_connection(client_reader, client_writer))
        self._connection_tasks.add(task)
        task.add_done_callback(self._connection_tasks.discard)
        task.add_done_callback(lambda _: client_writer.transport.abort())

    async def _relay_connection(self, client_reader, client_writer):
        with suppress(OSError):
            server_reader, server_writer = await asyncio.open_connection(*self._target)
            has_request = False

            def record_data(is_request):
                nonlocal has_request
                self.round_trip_count += has_request and not is_request
                has_request = is_request

            try:
                await asyncio.gather(
                    _forward(client_reader, server_writer, self._requests_enabled, lambda: record_data(True)),
                    _forward(server_reader, client_writer, self._replies_enabled, lambda: record_data(False)),
                )
            finally:
                server_writer.transport.abort()


async def _forward(reader, writer, enabled, on_data):
    with suppress(OSError):
        while data := await reader.read(256 * 1024):
            await enabled.wait()
            on_data()
            writer.write(data)
            await writer.drain()
    await enabled.wait()
    writer.close()
    with suppress(OSError):
        await writer.wait_closed()
