"""Gives each subscriber its own object of a stored body, because the first to succeed would delete a shared one."""

from stampbus._internal.formatting import format_error
from stampbus._internal.identifiers import compute_digest
from stampbus.claim_check.storage import BodyStorage
from stampbus.errors import ClaimCheckError, TransportError
from stampbus.serialization.frame import Claim, Frame


def derive_body_key(key: str, queue_name: str) -> str:
    """The key is the same when a relay is repeated, so the subscriber recognizes a copy that it has handled."""
    return compute_digest(key, queue_name)[:32]


def create_subscriber_frame(frame: Frame, queue_name: str) -> Frame:
    claim = frame.header["claim"]
    key = derive_body_key(claim["key"], queue_name)
    copy = frame.replace_headers(claim={**claim, "key": key})
    return Frame(copy.header, frame.body.replace(claim["key"].encode(), key.encode()))


class BodyCopier:
    """The objects of one batch of publications. Its methods block."""

    def __init__(self, storage: BodyStorage) -> None:
        self._storage = storage
        self._written_keys: set[str] = set()
        self._required_keys: dict[str, set[str]] = {}
        """By the key of the original."""

    @property
    def has_bodies(self) -> bool:
        return bool(self._required_keys)

    def copy_body(self, claim: Claim, queue_names: list[str]) -> None:
        """A later call for `claim` replaces the earlier one's `queue_names`."""
        keys = self._required_keys[claim["key"]] = {derive_body_key(claim["key"], name) for name in queue_names}
        if not (new_keys := keys - self._written_keys):
            return
        try:
            body = self._storage.read_body(claim)
        except ClaimCheckError:
            return  # Each subscriber records the failure, which a relay could only repeat.
        except Exception as error:  # Each file system has its own exception classes.
            url = self._storage.config.url
            raise TransportError(f"Reading a body from {url} failed: {format_error(error)}") from error
        if body is None:
            return  # An earlier relay of this publication has written the copies, and deleted the original.
        for key in new_keys:
            self._storage.write_body(key, body)
            self._written_keys.add(key)

    def delete_unused(self) -> None:
        """Call after the send. Deletes the originals, and the objects of subscriptions that were removed meanwhile."""
        unused_keys = self._written_keys.difference(*self._required_keys.values())
        self._storage.delete_bodies(self._required_keys.keys() | unused_keys)
