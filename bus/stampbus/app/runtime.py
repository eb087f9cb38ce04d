"""One configuration combined with an app's registry. A dispatch uses the same runtime from start to end."""

from collections.abc import Mapping
from dataclasses import replace

from pydantic_core import to_json

from stampbus._internal.formatting import format_suggestion
from stampbus._internal.identifiers import get_qualified_name
from stampbus.app.listeners import build_event_dispatcher
from stampbus.app.pipeline import BusPipeline
from stampbus.app.registry import Registry
from stampbus.config import Config
from stampbus.config.models import validate_known_keys
from stampbus.config.resolved import prefix_errors
from stampbus.dependencies.injector import Injection, Injector
from stampbus.errors import ConfigError, DecodeError
from stampbus.handlers.registry import Handler
from stampbus.jobs.stores import JobStores
from stampbus.middleware import Middleware, Next
from stampbus.middleware.session_scope import get_current_session
from stampbus.middleware.workflows import WorkflowDispatcher
from stampbus.retry import MultiplierRetryStrategy, RetryStrategy
from stampbus.sending.deduplication import UniqueKey
from stampbus.sending.destinations import DestinationResolver
from stampbus.sending.endpoint import Endpoint
from stampbus.serialization.schema import get_wire_schema


class Runtime:
    def __init__(self, config: Config, registry: Registry, endpoints: Mapping[str, Endpoint]) -> None:
        self.config = config
        self.registry = registry = replace(registry, types=registry.types.copy_with_routes(config.routing))
        registry.types.validate_names()
        self.endpoints = endpoints
        self._resolver = DestinationResolver(config, registry.types, endpoints)
        self.router = self._resolver.router
        self.retry_strategies = {name: self._get_retry_strategy(name) for name in config.work_transports}
        self.injector = Injector(registry.dependencies, get_current_session)
        self.injections = {
            handler: _compile_injection(handler, self.injector) for handler in registry.handlers if handler.parameters
        }
        self.events = build_event_dispatcher(registry.listeners, self.injector)
        self.injector.compile_providers()
        self._buses = {name: BusPipeline(name, registry, self._resolver, self.injections) for name in config.buses}
        self.pipelines = {name: bus.run for name, bus in self._buses.items()}
        self._dispatch_functions = {name: bus.workflows.dispatch for name, bus in self._buses.items()}
        self.job_stores = JobStores(config, endpoints)
        for handler in registry.handlers:
            validate_handler(handler, config)
        for message_class, declaration in registry.types.declarations.items():
            for name in declaration.transports:
                config.validate_destination(name, f"app.message({get_qualified_name(message_class)})")
        for name, schedule in config.schedules.items():
            if scheduled_class := registry.types.find(schedule.message):
                schema, body = get_wire_schema(scheduled_class, schedule.message), to_json(schedule.fields)
                try:
                    schema.load(body)
                except DecodeError as error:
                    raise ConfigError(f"schedules.{name}.fields: {error}") from None
                if unknown_fields := schema.find_unknown_fields(body):
                    raise ConfigError(f"schedules.{name}.fields: {schedule.message} has no field {unknown_fields[0]!r}")

    def get_pipeline(self, bus: str | None) -> Next:
        if pipeline := self._dispatch_functions.get(bus or self.config.default_bus):
            return pipeline
        raise ConfigError(f"Unknown bus {bus!r}.{format_suggestion(str(bus), self.pipelines)}")

    def get_workflow_dispatcher(self, bus: str | None) -> WorkflowDispatcher:
        self.get_pipeline(bus)
        return self._buses[bus or self.config.default_bus].workflows

    def get_unique_key(self, transport: str, key: str, message_id: str) -> UniqueKey:
        return self._resolver.get_unique_key(transport, key, message_id)

    def get_middleware_names(self, bus: str) -> list[str]:
        return self._buses[bus].middleware_names

    def build_batch_pipeline(self, bus: str, handle: Middleware) -> Next:
        return self._buses[bus].build_batch_chain(handle)

    def _get_retry_strategy(self, transport: str) -> RetryStrategy:
        retry = self.config.transports[transport].retry
        if retry.service is None:
            return MultiplierRetryStrategy(retry)
        with prefix_errors(f"transports.{transport}.retry_strategy.service"):
            validate_known_keys([retry.service], self.registry.retry_strategies, "retry strategy")
        return self.registry.retry_strategies[retry.service]


def _compile_injection(handler: Handler, injector: Injector) -> Injection:
    injection = injector.compile_injection(f"Handler {handler.name}", handler.parameters)
    if handler.batch_of:
        injection.reject_chain("envelope_chain", "it takes a batch, in which each message has its own stamps")
    return injection


def validate_handler(handler: Handler, config: Config) -> None:
    with prefix_errors(f"Handler {handler.name}"):
        validate_known_keys(filter(None, [handler.bus]), config.buses, "bus")
    if handler.from_transport:
        config.validate_destination(handler.from_transport, f"Handler {handler.name}")
        if handler.from_transport not in config.sync_transports:
            config.validate_queue(handler.from_transport, f"Handler {handler.name}")
