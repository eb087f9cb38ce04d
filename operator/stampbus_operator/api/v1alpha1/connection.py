"""The fields that a MessageTransport and a MessageTopic share."""

from typing import Annotated, Self, TypeVar

from pydantic import ConfigDict, Field, model_validator

from stampbus_operator.api.v1alpha1.base import (
    AppName,
    Model,
    Resource,
    SecretKeyRef,
    SecretSource,
    TransportName,
    build_cel_rules,
)


class ConnectionSpec(Model):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rules(("has(self.dsn) != has(self.dsnFrom)", "give dsn or dsnFrom"))
    )

    app: AppName
    """The MessageApp that it belongs to, in this namespace."""
    name: TransportName | None = None
    """The name that routes and code use for it. By default, the resource's name."""
    dsn: (
        Annotated[
            str,
            Field(
                max_length=2000,
                json_schema_extra=build_cel_rules(
                    (
                        "self.matches('^[a-z][a-z0-9+-]*://') && !self.matches('^(sqlite|in-memory|doctrine)[:+]')",
                        "must start with sync://, or with the scheme of a network broker, such as redis://",
                    ),
                    ("!self.matches('[@?]')", "put credentials in a Secret, named by dsnFrom, and options in options"),
                ),
            ),
        ]
        | None
    ) = None
    """The address of a broker that needs no credentials."""
    dsn_from: SecretSource | None = None
    """The Secret that holds the broker's address and credentials."""
    ca_from: SecretSource | None = None
    """The certificates, in PEM, of a private CA that signed the broker's certificate."""

    @model_validator(mode="after")
    def _validate_dsn_source(self) -> Self:
        if (self.dsn is None) == (self.dsn_from is None):
            raise ValueError("give dsn or dsnFrom")
        return self


ConnectionSpecT = TypeVar("ConnectionSpecT", bound=ConnectionSpec)


class ConnectionResource(Resource[ConnectionSpecT]):
    @property
    def transport_name(self) -> str:
        """Its key in stampbus.yaml."""
        return self.spec.name or self.name

    @property
    def secret_refs(self) -> list[SecretKeyRef]:
        return [source.secret_key_ref for source in (self.spec.dsn_from, self.spec.ca_from) if source]
