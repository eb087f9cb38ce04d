"""A parsed broker URL. Its string forms mask the credentials."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple, Self
from urllib.parse import parse_qsl, unquote, urlsplit

from stampbus._internal.redaction import MASK, register_secret
from stampbus.errors import ConfigError

_ENCODING_HINT = "Percent-encode any / ? # @ [ ] in the user or password, or use %env(urlencode:NAME)%"
# Symfony lists Redis hosts in the query, and then needs no //: redis:?host[one:26379]&host[two:26379]
_REDIS_SCHEME_WITHOUT_SLASHES = re.compile(r"^(rediss?):(?!//)(?=.*[?&]host(\[|%5B))", re.IGNORECASE)
_QUERY_HOST = re.compile(r"host\[(.*)\]")


class Host(NamedTuple):
    name: str
    port: int | None

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return name if self.port is None else f"{name}:{self.port}"


@dataclass(frozen=True, repr=False)
class Dsn:
    """Every field is percent-decoded except `path`, where `%2f` and `/` differ."""

    scheme: str
    hosts: tuple[Host, ...] = ()
    username: str | None = None
    password: str | None = None
    path: str = ""
    query: dict[str, str] = field(default_factory=dict, hash=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        # Errors never quote `text`: in a malformed DSN, the position of the password is unknown.
        scheme, separator, rest = _REDIS_SCHEME_WITHOUT_SLASHES.sub(r"\1://", text.strip()).partition("://")
        if not separator or not scheme.replace("-", "").replace("+", "").isalnum():
            raise ConfigError("a DSN starts with a scheme, such as redis://")
        try:
            url = urlsplit(f"//{rest}", allow_fragments=False)
            credentials, _, addresses = url.netloc.rpartition("@")
            hosts = tuple(_parse_host(address) for address in addresses.split(",") if address)
        except ValueError:
            raise ConfigError(f"the DSN's host or port is not valid. {_ENCODING_HINT}") from None
        if url.netloc and "@" in url.path + url.query:
            raise ConfigError(f"the DSN has an @ after its host. {_ENCODING_HINT}")

        username, _, password = credentials.partition(":")
        query = dict(parse_qsl(url.query.replace("+", "%2B"), keep_blank_values=True))
        for secret in (password, unquote(password), *(value for key, value in query.items() if "password" in key)):
            register_secret(secret, unquote(username))
        if scheme.lower() in ("redis", "rediss"):
            hosts = _pop_query_hosts(query) or hosts
        return cls(scheme.lower(), hosts, unquote(username) or None, unquote(password) or None, url.path, query)

    @property
    def segments(self) -> list[str]:
        """The non-empty, percent-decoded path segments."""
        return [unquote(part) for part in self.path.strip("/").split("/") if part]

    def __str__(self) -> str:
        credentials = f"{MASK}@" if self.username or self.password else ""
        return f"{self.scheme}://{credentials}{','.join(map(str, self.hosts))}{self.path}"

    def __repr__(self) -> str:
        return f"Dsn({str(self)!r})"


def _parse_host(address: str) -> Host:
    url = urlsplit(f"//{address}")
    return Host(unquote(url.hostname or "localhost"), url.port)


def _pop_query_hosts(query: dict[str, str]) -> tuple[Host, ...]:
    """Remove each `host[NAME:PORT]` from `query`. As in Symfony, the port defaults to 6379 even for a sentinel."""
    hosts = []
    for match in filter(None, map(_QUERY_HOST.fullmatch, list(query))):
        try:
            if query.pop(match[0]) or not match[1] or "/" in match[1]:
                raise ValueError
            host = _parse_host(match[1])
        except ValueError:
            raise ConfigError("write each host as host[NAME:PORT], with no value and no Unix socket") from None
        hosts.append(Host(host.name, host.port or 6379))
    return tuple(hosts)
