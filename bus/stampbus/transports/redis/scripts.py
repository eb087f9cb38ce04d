"""The Lua scripts. Each gets the stream and the sorted set as its keys, and the group as its first argument."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from stampbus.transports.base import BATCH_BYTES, BATCH_COUNT

_LUA_DIRECTORY = Path(__file__).with_name("lua")
_CONSTANTS = f"local BATCH_COUNT, BATCH_BYTES = {BATCH_COUNT}, {BATCH_BYTES}\n".encode()


class Script(NamedTuple):
    source: bytes
    sha: bytes


def _load_script(*names: str) -> Script:
    """Concatenate the named files, because Redis has no `require`."""
    source = _CONSTANTS + b"".join((_LUA_DIRECTORY / f"{name}.lua").read_bytes() for name in ("prelude", *names))
    return Script(source, hashlib.sha1(source, usedforsecurity=False).hexdigest().encode())


SETUP = _load_script("setup")
SEND = _load_script("delays", "send")
SEND_COPIES = _load_script("delays", "send_copies")
FETCH = _load_script("delays", "entries", "leases", "fetch")
SETTLE = _load_script("settle")
UPDATE_LEASES = _load_script("leases", "update_leases")
DEPTH = _load_script("leases", "depth")
BROWSE_READY = _load_script("entries", "leases", "browse_ready")
BROWSE_DELAYED = _load_script("delays", "browse_delayed")
COMPARE_AND_SET = _load_script("compare_and_set")
KEYED_SEND = _load_script("keyed", "keyed_send")
KEYED_FETCH = _load_script("keyed", "keyed_fetch")
KEYED_UPDATE = _load_script("keyed", "keyed_update")
KEYED_DEPTH = _load_script("keyed", "keyed_depth")
KEYED_BROWSE = _load_script("keyed", "keyed_browse")
KEYED_REMOVE = _load_script("keyed", "keyed_remove")
KEYED_BLOCKED = _load_script("keyed", "keyed_blocked")
JOBS_UPDATE = _load_script("jobs_update")
JOBS_READ = _load_script("jobs_records", "jobs_read")
JOBS_SEAL = _load_script("jobs_seal")
JOBS_UPDATE_MEMBERS = _load_script("jobs_records", "jobs_update_members")
