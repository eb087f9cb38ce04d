"""`stampbus setup`."""

from typing import Annotated

import typer

from stampbus.cli.app_loader import AppOption, ConfigOption, TransportsArgument, load_app, select_endpoints
from stampbus.errors import ConfigError, TransportError
from stampbus.serialization.error_records import escape_control_characters
from stampbus.topics.subscriptions import SubscriptionChange, remove_subscription, sync_subscriptions

UnsubscribeOption = Annotated[
    tuple[str, str] | None,
    typer.Option(metavar="TOPIC QUEUE", help="Only remove the subscription of this queue_name to this topic."),
]


def setup(
    transports: TransportsArgument = None,
    unsubscribe: UnsubscribeOption = None,
    app: AppOption = None,
    config: ConfigOption = None,
) -> None:
    """Create queues and tables ahead of time, and give the transports exactly their configured subscriptions."""
    application = load_app(app, config)
    resolved = application.reloader.config
    if unsubscribe:
        if transports:
            raise ConfigError("--unsubscribe takes no transport names")
        if not (change := remove_subscription(resolved, *unsubscribe)).removed_patterns:
            raise ConfigError(f"The queue {change.queue_name!r} has no subscription to the topic {change.topic!r}")
        return _print_change(change)
    failure_transports = [
        resolved.transports[name].failure_transport for name in select_endpoints(application, transports)
    ]
    endpoints = select_endpoints(application, transports and [*transports, *filter(None, failure_transports)])
    for name in [*endpoints, *resolved.topics]:
        try:
            application.reloader.endpoints[name].setup()
        except TransportError as error:
            raise TransportError(f"Cannot set up {name!r}: {error}") from None
        print(f"{name} is ready")
    for change in sync_subscriptions(resolved, [name for name in resolved.work_transports if name in endpoints]):
        _print_change(change)
    return None


def _print_change(change: SubscriptionChange) -> None:
    for verb, patterns in (("subscribed to", change.added_patterns), ("unsubscribed from", change.removed_patterns)):
        if patterns:
            print(escape_control_characters(f"{change.queue_name} {verb} {change.topic}: {', '.join(patterns)}"))
