"""Adds the subscriptions of a worker's transports: at its start, after a reload, and after a store has lost them."""

import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from stampbus.app.runtime import Runtime
from stampbus.concurrency.backoff import Backoff
from stampbus.concurrency.threads import MonitoredThread
from stampbus.config import Config
from stampbus.topics.endpoint import get_topic
from stampbus.topics.subscriptions import add_subscriptions

_CONFIG_CHECK_SECONDS = 0.5
_EPOCH_CHECK_SECONDS = 5


class _Subscriber:
    def __init__(self, get_runtime: Callable[[], Runtime], transport_names: Collection[str]) -> None:
        self._get_runtime = get_runtime
        self._transport_names = transport_names
        self._config: Config | None = None
        self._epochs: dict[str, str] = {}
        """For each topic that has the subscriptions of `_config`, its epoch at that time."""
        self._next_check_time = 0.0
        self._backoffs: dict[str, Backoff] = {}

    def update_subscriptions(self) -> None:
        runtime = self._get_runtime()
        if (config := runtime.config) is not self._config:
            self._config, self._epochs = config, {}
        if is_check_due := time.monotonic() >= self._next_check_time:
            self._next_check_time = time.monotonic() + _EPOCH_CHECK_SECONDS
        names = [name for name in config.work_transports if name in (self._transport_names or [name])]
        for topic_name in {topic for name in names for topic in config.transports[name].subscriptions}:
            if topic_name in self._epochs and not is_check_due:
                continue
            topic = get_topic(runtime.endpoints, topic_name)
            backoff = self._backoffs.setdefault(topic_name, Backoff(f"subscribe to the topic {topic_name!r}"))
            try:
                if self._epochs.get(topic_name) != topic.registry.read_snapshot().epoch:
                    add_subscriptions(config, topic, names)
                    self._epochs[topic_name] = topic.registry.snapshot.epoch
            except Exception as error:
                backoff.record_failure(error)
            else:
                backoff.reset()


@contextmanager
def maintain_subscriptions(get_runtime: Callable[[], Runtime], transport_names: Collection[str]) -> Iterator[None]:
    """The first attempt precedes the block. An empty `transport_names` selects all transports."""
    subscriber, stop_requested = _Subscriber(get_runtime, transport_names), threading.Event()

    def run_until_stopped() -> None:
        while not stop_requested.wait(_CONFIG_CHECK_SECONDS):
            subscriber.update_subscriptions()

    subscriber.update_subscriptions()
    thread = MonitoredThread(target=run_until_stopped, name="stampbus-subscriptions")
    thread.start()
    try:
        yield
    finally:
        stop_requested.set()
        thread.join(_CONFIG_CHECK_SECONDS)
