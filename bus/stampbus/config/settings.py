"""The environment variables that stampbus reads."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from stampbus._internal.formatting import get_violations
from stampbus.errors import ConfigError


class Environment(BaseSettings):
    """An empty variable counts as unset."""

    # Unlike `env_prefix`, an alias puts the variable's name in validation errors.
    model_config = SettingsConfigDict(
        alias_generator=lambda name: f"STAMPBUS_{name.upper()}", case_sensitive=True, env_ignore_empty=True
    )

    app: str | None = None
    config: Path | None = None
    log_format: Annotated[Literal["text", "json"], BeforeValidator(str.lower)] | None = None
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = "info"
    database_url: str | None = Field(default=None, validation_alias="DATABASE_URL", repr=False)
    kubernetes_host: str | None = Field(default=None, validation_alias="KUBERNETES_SERVICE_HOST")
    symfony_environment: str | None = Field(default=None, validation_alias="APP_ENV")


def read_environment() -> Environment:
    try:
        return Environment()
    except ValidationError as error:
        name, reason = get_violations(error).popitem()
        raise ConfigError(f"{name}: {reason}") from None
