"""Everything that an app's code declares, as opposed to its configuration."""

from dataclasses import dataclass, field

from stampbus.app.listeners import Listener
from stampbus.dependencies.injector import Dependencies
from stampbus.handlers.registry import HandlerRegistry
from stampbus.middleware import Middleware
from stampbus.middleware.sessions.base import SessionFactory
from stampbus.retry import RetryStrategy
from stampbus.serialization.message_types import MessageTypes


@dataclass
class Registry:
    session_factory: SessionFactory | None = None
    types: MessageTypes = field(default_factory=MessageTypes)
    handlers: HandlerRegistry = field(default_factory=HandlerRegistry)
    middleware: dict[str, Middleware] = field(default_factory=dict)
    listeners: list[Listener] = field(default_factory=list)
    dependencies: Dependencies = field(default_factory=Dependencies)
    retry_strategies: dict[str, RetryStrategy] = field(default_factory=dict)
