from typing import Annotated, ClassVar

from pydantic import Field

from stampbus_operator.api.v1alpha1.base import (
    AGE,
    MESSAGE,
    READY,
    AppName,
    Column,
    Model,
    Resource,
    Status,
    TransportName,
)

MessagePattern = Annotated[str, Field(min_length=1, max_length=300, pattern=r"^[^ \t\r\n*%]*\*?$")]


class RouteSpec(Model):
    app: AppName
    """The MessageApp that it belongs to, in this namespace."""
    messages: list[MessagePattern] = Field(min_length=1, max_length=200)
    """Classes, base classes or wire names, a prefix such as shop.events.*, or * for everything else."""
    transports: list[TransportName] = Field(min_length=1, max_length=16)
    """The transports and topics that each get a copy."""


class Unmatched(Model):
    message: str
    """The entry of `spec.messages`."""
    nearest: str | None = None
    """The known message with the most similar name."""


class RouteStatus(Status):
    unmatched: list[Unmatched] | None = None
    """Entries that match no message that the workers know, as last reported by one."""


class MessageRoute(Resource[RouteSpec]):
    """Which transports some messages are sent to. A change reaches running pods without a restart."""

    plural = "messageroutes"
    short_name = "mroute"
    status_model = RouteStatus
    columns: ClassVar[list[Column]] = [
        Column("App", ".spec.app"),
        Column("Status", f"{READY}.reason"),
        Column("Transports", ".spec.transports"),
        Column("Unmatched", ".status.unmatched[0].message"),
        AGE,
        Column("Messages", ".spec.messages", wide=True),
        MESSAGE,
    ]
