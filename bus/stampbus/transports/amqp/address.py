"""The hosts, credentials and TLS settings of a broker, as pika's connection parameters."""

import os
import ssl
from pathlib import Path
from typing import NamedTuple, Self

import pika

from stampbus._internal.formatting import format_error
from stampbus.errors import TransportError
from stampbus.transports.amqp.options import AmqpOptions, get_vhost
from stampbus.transports.base import TransportSpec
from stampbus.transports.dsn import Dsn, Host


class Address(NamedTuple):
    """Transports with equal addresses share their connections."""

    dsn: Dsn
    vhost: str
    timeout: float
    cacert: Path | None
    cert: Path | None
    key: Path | None
    verify: bool

    @classmethod
    def from_spec(cls, spec: TransportSpec[AmqpOptions]) -> Self:
        dsn, options = spec.dsn, spec.options
        server = Dsn(dsn.scheme, dsn.hosts or (Host("localhost", None),), dsn.username, dsn.password)
        return cls(server, get_vhost(dsn), options.timeout, options.cacert, options.cert, options.key, options.verify)

    def build_parameters(self, heartbeat: int) -> list[pika.ConnectionParameters]:
        """Return the parameters for each host, in the DSN's order."""
        ssl_context = self._create_ssl_context() if self.dsn.scheme == "amqps" else None
        return [
            pika.ConnectionParameters(
                host=host.name,
                port=host.port or (5671 if ssl_context else 5672),
                virtual_host=self.vhost,
                credentials=pika.PlainCredentials(self.dsn.username or "guest", self.dsn.password or "guest"),
                ssl_options=pika.SSLOptions(ssl_context, host.name) if ssl_context else None,
                heartbeat=heartbeat,
                # A host name can resolve to several addresses, which pika tries one at a time.
                socket_timeout=self.timeout / 2,
                stack_timeout=self.timeout,
                client_properties={"connection_name": f"stampbus {os.getpid()}"},
                # pika closes the connection on a larger message, which would then never reach the failure queue.
                max_inbound_message_body_size=pika.ConnectionParameters.MAX_INBOUND_MESSAGE_BODY_SIZE_LIMIT,
            )
            for host in self.dsn.hosts
        ]

    def _create_ssl_context(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.cacert)
            if self.cert:
                # Without `password`, OpenSSL prompts on the terminal for an encrypted key.
                context.load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            paths = ", ".join(str(path) for path in (self.cacert, self.cert, self.key) if path)
            raise TransportError(f"cannot load the TLS files {paths}: {format_error(error)}") from None
        if not self.verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context
