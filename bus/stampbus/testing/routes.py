from collections.abc import Iterable

from stampbus.app.app import App


def assert_all_routed(app: App, *, except_for: Iterable[type] = ()) -> None:
    """Fail if a known message has no route, or a route matches no known message."""
    runtime = app.reloader.get_runtime()
    exempt = tuple(except_for)
    unrouted = [
        message_class
        for message_class in runtime.router.find_unrouted_classes()
        if not issubclass(message_class, exempt)
    ]
    errors = [f"{runtime.registry.types.get_wire_name(message_class)} has no route." for message_class in unrouted]
    if errors := [*errors, *map(str, runtime.router.find_unmatched_routes())]:
        raise AssertionError("\n".join(errors))
