"""`stampbus dispatch`."""

import json
import sys
from decimal import Decimal
from typing import Annotated

import typer
from pydantic_core import from_json

from stampbus._internal.formatting import format_suggestion
from stampbus._internal.identifiers import generate_id
from stampbus.app.app import App
from stampbus.cli.app_loader import AppOption, ConfigOption, get_app_reference, load_app
from stampbus.cli.output import print_note
from stampbus.errors import ConfigError, DecodeError
from stampbus.routing import match_routes
from stampbus.sending.endpoint import Endpoint
from stampbus.sending.sender import prepare_send, send_pending
from stampbus.serialization.frame import Frame, create_header
from stampbus.serialization.schema import get_wire_schema
from stampbus.stamps import (
    CorrelationStamp,
    DelayStamp,
    HandledStamp,
    MessageIdStamp,
    SentStamp,
    Stamp,
    TransportNamesStamp,
)


def dispatch(
    type_name: Annotated[str, typer.Argument(metavar="TYPE", help="The message's wire name.")],
    fields: Annotated[str, typer.Argument(metavar="JSON", help="Its fields, or - to read them from stdin.")] = "{}",
    transport: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Override the route.")] = None,
    delay: Annotated[float, typer.Option(min=0, metavar="MS", help="Delay in milliseconds.")] = 0,
    bus: Annotated[str | None, typer.Option(metavar="NAME", help="Use this bus.")] = None,
    correlation_id: Annotated[str | None, typer.Option(metavar="ID", help="The correlation id.")] = None,
    app: AppOption = None,
    config: ConfigOption = None,
) -> None:
    """Send one message, and print its id.

    With the app, the message is validated and dispatched on its bus. With only the configuration, it is sent unchanged.
    """
    application = load_app(app, config)
    body = sys.stdin.buffer.read() if fields == "-" else fields.encode(errors="surrogateescape")
    try:
        body = body.decode("utf-8-sig").strip().encode()
        from_json(body, allow_inf_nan=False)
        input_value = json.loads(body, parse_float=Decimal)
    except ValueError as error:
        raise DecodeError(f"The message is not valid JSON: {error}") from None
    try:
        delay_stamp = DelayStamp(delay)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="'--delay'") from None
    message_id = generate_id()
    if get_app_reference(app):
        stamps: list[Stamp] = [MessageIdStamp(message_id), delay_stamp]
        stamps += [TransportNamesStamp(transport)] if transport else []
        stamps += [CorrelationStamp(correlation_id)] if correlation_id else []
        types = application.reloader.get_runtime().registry.types
        message_class = types.get_class(type_name)
        schema = get_wire_schema(message_class, types.get_wire_name(message_class))
        message = schema.load(body)
        _validate_lossless_input(input_value, from_json(schema.dump(message)), message_class.__qualname__)
        envelope = (application.bus(bus) if bus else application).dispatch(message, *stamps)
        if envelope.last(HandledStamp) and not envelope.last(SentStamp):
            print_note(f"{type_name} has no route, so it was handled in this process.")
    else:
        header = create_header(type_name, delay / 1000)
        header["id"], header["correlation_id"] = message_id, correlation_id or message_id
        if bus:
            if bus not in application.reloader.config.buses:
                raise ConfigError(f"Unknown bus {bus!r}.{format_suggestion(bus, application.reloader.config.buses)}")
            header["bus"] = bus
        frame = Frame(header, body)
        send_pending(
            [
                prepare_send(frame, delay / 1000, endpoint)
                for endpoint in _find_endpoints(application, type_name, transport)
            ]
        )
    print(message_id)


def _validate_lossless_input(input_value: object, decoded_value: object, path: str) -> None:
    """Reject unknown fields, which decoding ignores to allow rollouts, and numbers that a float would round."""
    if isinstance(input_value, dict) and isinstance(decoded_value, dict):
        for name, value in input_value.items():
            if name not in decoded_value:
                raise DecodeError(f"{path} has no field {name!r}.{format_suggestion(name, decoded_value)}")
            _validate_lossless_input(value, decoded_value[name], f"{path}.{name}")
    elif isinstance(input_value, list) and isinstance(decoded_value, list):
        for index, pair in enumerate(zip(input_value, decoded_value, strict=False)):
            _validate_lossless_input(*pair, f"{path}.{index}")
    elif isinstance(input_value, Decimal | int) and isinstance(decoded_value, float):
        # `decoded_value` may be another member of a set, whose order is not preserved.
        number = Decimal(input_value)
        rounded = float(number)
        if number not in (Decimal(repr(rounded)), Decimal(f"{rounded:.{len(number.as_tuple().digits)}g}")):
            raise DecodeError(f"{path} is a float, which would round {number} to {rounded!r}. Declare it as a Decimal.")


def _find_endpoints(app: App, type_name: str, transport_names: list[str] | None) -> list[Endpoint]:
    config = app.reloader.config
    if not (names := transport_names or match_routes(config.routing, [type_name])):
        raise ConfigError(
            f"No route matches {type_name!r}. Give --app or --transport.{format_suggestion(type_name, config.routing)}"
        )
    for name in names:
        config.validate_broker_destination(name, "")
    return [app.reloader.endpoints[name] for name in dict.fromkeys(names)]
