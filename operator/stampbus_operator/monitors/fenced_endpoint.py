"""Keeps the threads of an operator that has lost its Lease from changing a queue."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from stampbus.errors import TransportError
from stampbus.sending.endpoint import Endpoint
from stampbus.transports import Browser, Outgoing, TransportOptions, TransportSpec


class FencedEndpoint(Endpoint):
    def __init__(
        self,
        name: str,
        spec: TransportSpec[TransportOptions],
        is_leader: Callable[[], bool],
        key_store: Endpoint | None = None,
    ) -> None:
        super().__init__(name, spec, key_store=key_store)
        self._is_leader = is_leader

    def send(self, messages: Sequence[Outgoing]) -> list[str | None]:
        self._require_leadership()
        return super().send(messages)

    def browse(self) -> AbstractContextManager[Browser]:
        self._require_leadership()
        return super().browse()

    def _require_leadership(self) -> None:
        if not self._is_leader():
            raise TransportError("this operator is not the leader")
