"""Base models of the custom resources. The CRDs, including their descriptions, are generated from the models."""

from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel
from pydantic.config import JsonDict

Json = dict[str, Any]
Text = Annotated[str, Field(min_length=1, max_length=300)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Image = Annotated[str, Field(max_length=1000, pattern=r"^[!-~]+$")]
Timestamp = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
ResourceName = Annotated[str, Field(max_length=63, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
TransportName = Annotated[str, Field(max_length=100, pattern=r"^[A-Za-z0-9][-A-Za-z0-9_.]*$")]


def build_cel_rules(*rules_and_messages: tuple[str, str]) -> JsonDict:
    """CEL rules for the API server, each with its message."""
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in rules_and_messages]}


IMMUTABLE = build_cel_rules(("self == oldSelf", "cannot be changed; create another resource"))
AppName = Annotated[ResourceName, Field(json_schema_extra=IMMUTABLE)]


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, populate_by_name=True, extra="forbid", frozen=True, use_attribute_docstrings=True
    )

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


class SecretKeyRef(Model):
    name: Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
    """The Secret's name."""
    key: Annotated[str, Field(max_length=253, pattern=r"^[-._a-zA-Z0-9]+$")]
    """The key within it."""


class SecretSource(Model):
    secret_key_ref: SecretKeyRef
    """A key of a Secret in this namespace."""


class EnvVar(Model):
    model_config = ConfigDict(
        json_schema_extra=build_cel_rules(
            ("!(has(self.value) && has(self.valueFrom))", "give value or valueFrom, not both")
        )
    )

    name: Name
    """The variable's name."""
    value: str | None = None
    """Its value."""
    value_from: Json | None = None
    """Where its value comes from, as in a container."""


class Condition(Model):
    type: str
    """The condition's type."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition is met."""
    reason: str
    """The machine-readable cause."""
    message: str = ""
    """The human-readable cause."""
    observed_generation: int | None = None
    """The generation that it describes."""
    last_transition_time: Timestamp | None = None
    """When `status` last changed."""


class Status(Model):
    observed_generation: int | None = None
    """The generation that the operator last acted on."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """The resource's state. When Ready is false, its reason and message say why."""


class Metadata(Model):
    model_config = ConfigDict(extra="ignore")

    name: str
    namespace: str = "default"
    uid: str = ""
    generation: int = 1
    creation_timestamp: str = ""
    annotations: dict[str, str] = Field(default_factory=dict)


class Column(NamedTuple):
    name: str
    path: str
    type: str = "string"
    wide: bool = False


READY = '.status.conditions[?(@.type=="Ready")]'
AGE = Column("Age", ".metadata.creationTimestamp", "date")
MESSAGE = Column("Message", f"{READY}.message", wide=True)

SpecT = TypeVar("SpecT", bound=Model)


class Resource(Model, Generic[SpecT]):
    model_config = ConfigDict(extra="ignore")

    plural: ClassVar[str]
    short_name: ClassVar[str]
    columns: ClassVar[list[Column]]
    selectable: ClassVar[list[str]] = [".spec.app"]
    status_model: ClassVar[type[Status] | None] = None
    max_name_length: ClassVar[int] = 63
    """The default is the length limit of a label value, because most names are used as one."""

    metadata: Metadata
    spec: SpecT

    @property
    def name(self) -> str:
        return self.metadata.name
