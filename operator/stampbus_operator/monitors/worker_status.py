"""Fetches the /status document of consumers."""

import asyncio

import aiohttp
from yarl import URL

from stampbus.telemetry.worker_report import WorkerReport
from stampbus_operator.api import names

_TIMEOUT = aiohttp.ClientTimeout(total=2)
_MAX_RESPONSE_BYTES = 512 * 1024


async def fetch_report(session: aiohttp.ClientSession, address: str) -> WorkerReport | None:
    """Return None without a valid response. The pod is untrusted: redirects are ignored and the size is limited."""
    url = URL.build(scheme="http", host=address, port=names.STATUS_PORT, path="/status")
    try:
        async with session.get(url, timeout=_TIMEOUT, allow_redirects=False, auto_decompress=False) as response:
            body = await response.content.readexactly(min(response.content_length or 0, _MAX_RESPONSE_BYTES))
        return WorkerReport.model_validate_json(body)
    except (aiohttp.ClientError, asyncio.IncompleteReadError, TimeoutError, ValueError):
        return None
