"""The instances of message-scoped providers, for one attempt."""

from collections.abc import Callable, Mapping
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from stampbus.concurrency.greenlet_bridge import get_target_loop, is_in_greenlet, wait_for
from stampbus.dependencies.hosted_context import HostedContext, get_exc_info
from stampbus.dependencies.providers import Provider
from stampbus.envelope import Envelope

T = TypeVar("T")

_Exit = Callable[[Any, BaseException | None, Any], object]


class MessageScope:
    __slots__ = ("_exits", "envelope", "instances")

    def __init__(self, envelope: Envelope[Any] | None) -> None:
        self.envelope = envelope
        self.instances: dict[Provider, Any] = {}
        self._exits: list[_Exit] = []

    def open_instance(self, provider: Provider, arguments: Mapping[str, Any]) -> Any:
        instance = provider.factory(**arguments)
        if not provider.has_teardown:
            instance = wait_for(instance) if provider.is_async else instance
        elif provider.is_async and is_in_greenlet():
            manager, instance = instance, wait_for(instance.__aenter__())
            self._exits.append(partial(_exit_in_task, manager))
        else:
            manager = HostedContext(instance, get_target_loop(), copy_context()) if provider.is_async else instance
            instance = manager.__enter__()
            self._exits.append(manager.__exit__)
        self.instances[provider] = instance
        return instance

    def close(self, error: BaseException | None) -> BaseException | None:
        """Raise `error` in each generator, the latest first. Return it, or the exception that one raised instead."""
        while self._exits:
            try:
                self._exits.pop()(*get_exc_info(error))
            except BaseException as exit_error:
                error = exit_error
        return error

    def run(self, function: Callable[["MessageScope"], T]) -> T:
        """Call `function`, and then close."""
        try:
            result = function(self)
        except BaseException as error:
            if (exit_error := self.close(error)) is not None and exit_error is not error:
                raise exit_error from error
            raise
        if (exit_error := self.close(None)) is not None:
            raise exit_error
        return result


def _exit_in_task(manager: Any, *exc_info: object) -> None:
    wait_for(manager.__aexit__(*exc_info))
