"""The bodies that a dispatch stores before it sends their references."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from stampbus.claim_check.storage import BodyStorage
from stampbus.concurrency.greenlet_bridge import raise_if_cancelled
from stampbus.envelope import Envelope
from stampbus.serialization.frame import Frame
from stampbus.stamps import NonSendableStamp


class Upload(NamedTuple):
    storage: BodyStorage
    key: str
    body: bytes
    list_copy_keys: Callable[[str], Iterable[str]] = lambda key: ()
    """Returns the keys of the objects that the destination may have copied from `key`."""


@dataclass(frozen=True, slots=True)
class StepUploadsStamp(NonSendableStamp):
    """The bodies of the steps in a message's header. They are stored when that message is sent."""

    uploads: Sequence[Upload] = field(repr=False, compare=False)


def get_step_uploads(envelope: Envelope[Any]) -> Sequence[Upload]:
    return stamp.uploads if (stamp := envelope.last(StepUploadsStamp)) else ()


def replace_large_body(frame: Frame, storage: BodyStorage | None) -> tuple[Frame, Upload | None]:
    """Return the frame to send, and the upload that must precede it if its body is over the threshold."""
    if not storage or len(frame.body) <= storage.config.threshold:
        return frame, None
    reference = storage.create_reference(frame)
    return reference, Upload(storage, reference.header["claim"]["key"], frame.body)


def write_uploads(uploads: Sequence[Upload]) -> None:
    """Store all of `uploads`, or none."""
    for index, upload in enumerate(uploads):
        try:
            upload.storage.write_body(upload.key, upload.body)
            raise_if_cancelled()
        except BaseException:
            delete_uploads(uploads[: index + 1])
            raise


def delete_uploads(uploads: Iterable[Upload]) -> None:
    for storage, group in groupby(uploads, lambda upload: upload.storage):
        storage.delete_bodies(key for upload in group for key in (upload.key, *upload.list_copy_keys(upload.key)))


def create_deletion_callback(uploads: Iterable[Upload]) -> Callable[[], None]:
    """Return a function that deletes `uploads` on a thread, since it may be called on an event loop."""
    references = [upload._replace(body=b"") for upload in uploads]  # A long transaction must not retain the bodies.
    return threading.Thread(target=delete_uploads, args=[references], name="stampbus-claim-check", daemon=False).start
