"""A lifespan and request ids for FastAPI, Starlette and other ASGI frameworks. It imports none of them."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from stampbus._internal.identifiers import generate_id
from stampbus.app.app import App
from stampbus.middleware.correlation import bind_correlation_id
from stampbus.telemetry import configure_logging, configure_tracing

__all__ = ["RequestIdMiddleware", "create_lifespan"]

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
_AsgiApp = Callable[[_Message, _Receive, _Send], Awaitable[None]]

_REQUEST_ID_PATTERN = re.compile(rb"[A-Za-z0-9][A-Za-z0-9_.:/+=-]{0,127}")


def create_lifespan(
    app: App, *, configure_telemetry: bool = True
) -> Callable[[object], AbstractAsyncContextManager[None]]:
    """Return a `lifespan` that validates `app` when the server starts, and closes it when that stops.

    With `configure_telemetry`, it sets up logging and tracing as a worker does, unless the program has its own.
    """

    @asynccontextmanager
    async def run_lifespan(_: object) -> AsyncIterator[None]:
        if configure_telemetry:
            configure_logging()
            configure_tracing()
        # A worker that stops in this process must not close the dependencies that requests use.
        with app.reloader.get_runtime().registry.dependencies.app_scope.hold_open():
            try:
                yield
            finally:
                await app.aclose()

    return run_lifespan


class RequestIdMiddleware:
    """Makes a request's id the correlation id of the messages that it dispatches, and returns it in the response.

    The id reaches logs and broker headers, so one that is missing or is not a plain token is replaced by a new one.
    """

    def __init__(self, app: _AsgiApp, header_name: str = "X-Request-Id") -> None:
        self._app = app
        self._header_name = header_name.lower().encode("ascii")

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        value = next((value for name, value in scope["headers"] if name.lower() == self._header_name), b"")
        request_id = value.decode() if _REQUEST_ID_PATTERN.fullmatch(value) else generate_id()
        scope.setdefault("state", {})["request_id"] = request_id

        async def send_with_header(message: _Message) -> None:
            if message["type"] in ("http.response.start", "websocket.accept"):
                headers = [header for header in message.get("headers", ()) if header[0].lower() != self._header_name]
                message = {**message, "headers": [*headers, (self._header_name, request_id.encode())]}
            await send(message)

        with bind_correlation_id(request_id):
            return await self._app(scope, receive, send_with_header)
