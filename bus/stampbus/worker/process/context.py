from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from stampbus.worker.lease_manager import DeliverySource
from stampbus.worker.process.shared_limit import SharedAttemptLimit

if TYPE_CHECKING:
    from stampbus.worker.process.child import Command


@dataclass(frozen=True)
class ProcessContext:
    """What `stampbus consume` tells a worker about its related processes. An embedded worker has none."""

    suspect_command: Command | None = None
    """Starts the child process that runs messages after a crash."""
    get_parent_source: Callable[[str], DeliverySource] | None = None
    """Set in that child. Returns the source that replaces the named transport's queue."""
    shared_attempt_limit: SharedAttemptLimit | None = None
