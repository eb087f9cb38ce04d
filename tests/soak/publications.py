"""Publishes to a topic with two subscribers, and counts the copies that neither handles."""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from stampbus import App, Envelope, OrderingKeyStamp, TransportError, TransportNamesStamp
from tests.support.polling import wait_until
from tests.support.worker_harness import TIMEOUT_SECONDS

SUBSCRIBERS = ("billing", "shipping")


@dataclass(frozen=True)
class Announcement:
    __message_name__ = "soak.announcement"
    number: int


class PublicationResult(NamedTuple):
    published: int
    lost_copies: int

    @property
    def is_successful(self):
        return self.published > 0 and self.lost_copies == 0


class Publications:
    def __init__(self, harness):
        """Add the topic `events` to the configuration of `harness`, which has no workers yet."""
        self._harness = harness
        self._confirmed_numbers = set()
        config, work = harness.config, harness.config["transports"]["work"]
        options = {"topic_name": harness.get_queue_name(), "timeout": work["options"]["timeout"]}
        config["topics"] = {"events": {"dsn": work["dsn"], "options": options, "store": config.get("store")}}
        for name in SUBSCRIBERS:
            options = work["options"] | {"queue_name": f"{harness.get_queue_name()}-{name}"}
            config["transports"][name] = work | {"options": options, "subscriptions": {"events": "soak.*"}}
        harness.transport_names = (*SUBSCRIBERS, *harness.transport_names)
        harness.save_config()
        harness.app = App(config)

    def try_to_publish(self, count, *, is_keyed):
        messages = [self._harness.create_message(Announcement) for _ in range(count)]
        envelopes = [Envelope.wrap(message, OrderingKeyStamp(str(message.number % 7))) for message in messages]
        with suppress(TransportError):
            self._harness.app.dispatch_many(envelopes if is_keyed else messages, TransportNamesStamp("events"))
            self._confirmed_numbers.update(message.number for message in messages)

    def wait_until_complete(self):
        """Return when nothing is missing, or when no copy has been handled for TIMEOUT_SECONDS."""
        with suppress(TimeoutError):
            while (result := self.count_copies()).lost_copies:
                self._wait_for_change(result)

    def count_copies(self):
        get_counts = self._harness.event_log.get_counts
        lost_count = sum(len(self._confirmed_numbers - get_counts(name).keys()) for name in SUBSCRIBERS)
        return PublicationResult(len(self._confirmed_numbers), lost_count)

    def _wait_for_change(self, previous_result):
        def has_changed():
            self._harness.replace_killed_workers()
            return self.count_copies() != previous_result

        wait_until(has_changed, TIMEOUT_SECONDS, interval=0.2, error=TimeoutError)
