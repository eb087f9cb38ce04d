from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from pydantic import Field, field_validator

from stampbus.transports.base import TransportOptions
from stampbus.transports.dsn import Dsn


def get_sqlite_path(dsn: Dsn) -> Path:
    return Path(unquote(dsn.path.removeprefix("/"), errors="surrogateescape"))


class SqlOptions(TransportOptions):
    """SQLite ignores all but `table_name`, so that one configuration serves both databases."""

    # PostgreSQL truncates names at 63 bytes, and the index adds a suffix.
    table_name: str = Field(default="stampbus_messages", pattern=r"^[A-Za-z_][A-Za-z0-9_]{0,54}$")
    use_notify: bool = True
    pgbouncer: bool = False
    pool_size: int = Field(default=5, ge=1)

    # libpq's parameters, under its names.
    application_name: str = "stampbus"
    channel_binding: Literal["disable", "prefer", "require"] | None = None
    connect_timeout: int | None = Field(default=None, ge=2)
    host: Path | None = None
    options: str = ""
    sslmode: Literal["disable", "allow", "prefer", "require", "verify-ca", "verify-full"] | None = None
    sslrootcert: Literal["system"] | Path | None = Field(default=None, union_mode="left_to_right")
    sslcert: Path | None = None
    sslkey: Path | None = None
    sslcrl: Path | None = None
    target_session_attrs: Literal["any", "read-write", "primary"] = "read-write"

    @field_validator("queue_name", "application_name", "options")
    @classmethod
    def _reject_nul(cls, text: str) -> str:
        if "\0" in text:
            raise ValueError("a database cannot take a NUL character")
        return text

    @field_validator("host")
    @classmethod
    def _validate_socket_directory(cls, host: Path | None) -> Path | None:
        if host and (not host.is_absolute() or "," in str(host)):
            raise ValueError("this option is for the directory of a Unix socket. A host name goes after the DSN's @")
        return host
