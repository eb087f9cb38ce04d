from typing import Annotated, Any

from pydantic import GetCoreSchemaHandler, TypeAdapter, ValidationInfo
from pydantic_core import CoreSchema, core_schema

from stampbus.envelope import Envelope
from stampbus.errors import ValidationFailedError
from stampbus.middleware import Next
from stampbus.serialization.schema import get_schema, has_fields
from stampbus.stamps import ValidationStamp


def validate_message(envelope: Envelope[Any], call_next: Next) -> Envelope[Any]:
    validate_envelope(envelope)
    return call_next(envelope)


def validate_envelope(envelope: Envelope[Any]) -> None:
    """Check the message against its pydantic constraints, including the groups that its ValidationStamp names."""
    message_class = type(envelope.message)
    stamp = envelope.last(ValidationStamp)
    if has_fields(message_class) and (
        violations := get_schema(message_class).find_violations(envelope.message, stamp.groups if stamp else ())
    ):
        raise ValidationFailedError(message_class.__qualname__, violations)


class InGroup:
    """Constraints that apply only if a ValidationStamp names the group: `Annotated[str, InGroup("paid", ...)]`."""

    def __init__(self, group: str, *constraints: object) -> None:
        self.group = group
        self.constraints = constraints

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        adapter: TypeAdapter[Any] = TypeAdapter(Annotated[source, *self.constraints])

        def validate_value(value: Any, info: ValidationInfo) -> Any:
            if isinstance(info.context, dict) and self.group in info.context.get("groups", ()):
                adapter.validate_python(value)
            return value

        return core_schema.with_info_after_validator_function(validate_value, handler(source))
