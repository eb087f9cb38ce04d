import socket

from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from stampbus._internal.formatting import format_violations, get_violations
from stampbus.errors import ConfigError
from stampbus_operator.api import names


class OperatorSettings(BaseSettings):
    """The operator's environment variables. An empty one counts as unset."""

    # Unlike `env_prefix`, an alias puts the variable's name in validation errors.
    model_config = SettingsConfigDict(
        alias_generator=lambda name: f"STAMPBUS_OPERATOR_{name.upper()}", case_sensitive=True, env_ignore_empty=True
    )

    status_port: int = Field(default=names.STATUS_PORT, ge=1, le=65535)
    """The port of the operator's own /livez, /readyz and /metrics."""
    resync_seconds: float = Field(default=60, ge=1, allow_inf_nan=False)
    """The interval at which the cache is compared with the API server."""
    lease_name: str = "stampbus-operator"
    lease_namespace: str | None = None
    """The namespace of the Lease. Without one there is no leader election, and only one operator may run."""
    pod_name: str = Field(default_factory=socket.gethostname)
    """This operator's identity in the Lease."""


def read_settings() -> OperatorSettings:
    try:
        return OperatorSettings()
    except ValidationError as error:
        raise ConfigError(format_violations(get_violations(error))) from None
