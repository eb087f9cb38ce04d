"""The objects under one configured prefix, reached through fsspec."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from stampbus._internal.formatting import ensure_period, format_error
from stampbus._internal.identifiers import generate_id
from stampbus.config.models import ClaimCheckConfig
from stampbus.errors import ClaimCheckError, ConfigError, TransportError
from stampbus.serialization.frame import Claim, Frame
from stampbus.serialization.serializer import validate_size

logger = logging.getLogger("stampbus")

_KEY_PATTERN = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class BodyStorage:
    """Its methods block. `timeout` limits each connection attempt and each read, in seconds."""

    config: ClaimCheckConfig
    timeout: float

    def validate_installation(self) -> None:
        for package in ("fsspec", "s3fs") if self.config.protocol == "s3" else ("fsspec",):
            if not find_spec(package):
                extra = "s3" if self.config.protocol == "s3" else "claim-check"
                raise ConfigError(f"claim_check needs the package {package}. Install stampbus[{extra}].")

    def create_reference(self, frame: Frame) -> Frame:
        """Return a frame that refers to the body of `frame` by a new key. Raises EncodeError past `max_size`."""
        validate_size(frame.header["type"], frame.body, self.config.max_size)
        claim: Claim = {"key": generate_id(), "size": len(frame.body), "sha256": hashlib.sha256(frame.body).hexdigest()}
        # Not JSON, so a worker without the claim check fails the message and cannot decode it to default values.
        placeholder = f"(claim check: {claim['size']:,} bytes in the object {claim['key']})"
        return Frame(frame.replace_headers(claim=claim).header, placeholder.encode())

    def write_body(self, key: str, body: bytes) -> None:
        """Return when `body` is durable."""
        try:
            self._write_object(self._get_path(key), body)
        except Exception as error:  # Each file system has its own exception classes.
            reason = ensure_period(format_error(error))
            raise TransportError(f"Storing a body in {self.config.url} failed: {reason} Nothing was sent.") from error

    def read_body(self, claim: Claim) -> bytes | None:
        """Return None if the object is missing. Raises ClaimCheckError, or the error of the file system."""
        path, size = self._get_path(claim["key"]), claim["size"]
        if size > self.config.max_size:
            raise ClaimCheckError(f"The body takes {size:,} bytes, over claim_check.max_size, {self.config.max_size:,}")
        try:
            body = self._read_object(path, size + 1)
        except FileNotFoundError:
            return None
        if hashlib.sha256(body).hexdigest() != claim["sha256"]:
            raise ClaimCheckError(f"The object {claim['key']} in {self.config.url} does not match its SHA-256 digest")
        return body

    def delete_bodies(self, keys: Iterable[str]) -> None:
        """Errors are logged, because no message depends on a deletion. After one, no further key is attempted."""
        remaining_keys = [*filter(_KEY_PATTERN.fullmatch, keys)]
        try:
            while remaining_keys:
                with suppress(FileNotFoundError):
                    self._delete_object(self._get_path(remaining_keys[-1]))
                remaining_keys.pop()
        except Exception as error:
            logger.warning(
                "Deleting from %s failed: %s These unused objects may remain: %s",
                self.config.url,
                ensure_period(format_error(error)),
                ", ".join(remaining_keys),
            )

    def _get_path(self, key: str) -> str:
        if not _KEY_PATTERN.fullmatch(key):
            raise ClaimCheckError(f"A claim check's key must be 32 hexadecimal digits, got {key[:80]!r}")
        return f"{self.config.prefix}/{key}"

    def _write_object(self, path: str, body: bytes) -> None:
        file_system = self._get_file_system()
        if self.config.protocol == "s3":
            file_system.pipe_file(path, body)
            return
        file_system.makedirs(self.config.prefix, exist_ok=True)
        with file_system.open(path, "wb") as file:
            file.write(body)
        # Otherwise a power failure could keep the message and lose its body.
        for synced_path in (path, self.config.prefix):
            descriptor = os.open(synced_path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _read_object(self, path: str, max_size: int) -> bytes:
        body: bytes = self._get_file_system().cat_file(path, start=0, end=max_size)
        return body

    def _delete_object(self, path: str) -> None:
        self._get_file_system().rm_file(path)

    def _get_file_system(self) -> Any:
        """fsspec caches the instance for each process, so a forked child gets its own."""
        import fsspec

        if self.config.protocol != "s3":
            return fsspec.filesystem("file")
        client_config = {
            "connect_timeout": self.timeout,
            "read_timeout": self.timeout,
            "retries": {"max_attempts": 1},  # They multiply with those of s3fs.
            "response_checksum_validation": "when_required",  # `read_body` reports corruption, and not as an outage.
        }
        options = self.config.options
        return fsspec.filesystem("s3", **options | {"config_kwargs": client_config | options.get("config_kwargs", {})})
