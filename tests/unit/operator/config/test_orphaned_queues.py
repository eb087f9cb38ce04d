import pytest

from stampbus_operator.config.orphaned_queues import find_removable_queues
from tests.support.operator.builders import REDIS, build_app, build_route, build_transport, merge_config


def get_queues(state):
    """Each queue in the configuration, as (scheme, queue name, whether it holds failures)."""
    specs = (settings.spec for settings in state.resolve().transports.values())
    return {(spec.dsn.scheme, spec.options.queue_name, spec.holds_failures) for spec in specs}


def get_orphan_reasons(state):
    return {name: queue.orphan_reason for name, queue in state.queues.items() if queue.orphan_reason}


@pytest.mark.parametrize("dsn", [REDIS, f"{REDIS}?queue_name=q", f"{REDIS}/stream"])
@pytest.mark.parametrize(
    "after",
    [
        [],
        [build_transport(key="other")],
        [build_transport(options={"queue_name": "renamed"})],
        [build_transport(name="renamed")],
        [build_transport(), build_transport("failed", key="other")],
        [build_transport("successor", name="async", key="other")],
    ],
)
def test_resource_change_removes_no_queue(dsn, after):
    before, _ = merge_config(build_transport(), dsn=dsn)
    state, condition_failures = merge_config(*after, before=before, dsn=dsn)
    assert condition_failures == {}
    assert get_queues(before) <= get_queues(state)
    assert merge_config(*after, before=state, dsn=dsn)[0] == state


def test_broker_change_renames_old_queue():
    state, _ = merge_config(
        build_transport(key="other"), build_route(), before=merge_config(build_transport(), build_route())[0]
    )
    (old,) = get_orphan_reasons(state)
    config = state.resolve()
    assert (config.transports[old].spec.dsn.scheme, config.transports["async"].spec.dsn.scheme) == ("redis", "amqp")
    assert config.routing == {"shop.Order": ("async",)}


def test_restored_broker_is_no_longer_orphaned():
    moved, _ = merge_config(build_transport(key="other"), before=merge_config(build_transport())[0])
    back, _ = merge_config(build_transport(), before=moved)
    assert [back.resolve().transports[name].spec.dsn.scheme for name in get_orphan_reasons(back)] == ["amqp"]


def test_removes_work_queue_before_failure_queue():
    state, _ = merge_config(before=merge_config(build_transport())[0])
    assert get_orphan_reasons(state) == {"async": "deleted"}

    state, _ = merge_config(before=state, removable_queues=["async"])
    assert get_queues(state) == {("redis", "prod.async_failed", True)}

    state, _ = merge_config(before=state, removable_queues=list(get_orphan_reasons(state)))
    assert get_queues(state) == set()


@pytest.mark.parametrize(
    ("routes", "empty_for", "unchanged_for", "expected"),
    [
        pytest.param([], {"async": 121}, 121, {"async"}, id="empty for long enough"),
        pytest.param([], {}, 9999, set(), id="not yet read, as after a restart"),
        pytest.param([], {"async": 5}, 9999, set(), id="just emptied"),
        pytest.param([], {"async": 9999}, 5, set(), id="pods may still have the old routes"),
        pytest.param([build_route()], {"async": 9999}, 9999, set(), id="a route still names it"),
    ],
)
def test_orphan_is_removable_only_when_drained_and_unrouted(routes, empty_for, unchanged_for, expected):
    state, _ = merge_config(*routes, before=merge_config(build_transport(), build_route())[0])
    assert find_removable_queues(state, [], empty_for, unchanged_for) == expected


def test_deleted_sync_transport_is_removed_with_last_route():
    before, _ = merge_config(build_transport(dsn="sync://"), build_route())
    held, _ = merge_config(build_route(), before=before)
    assert (get_orphan_reasons(held), merge_config(before=held)[0].queues) == ({"async": "deleted"}, {})


def test_removal_token_is_unique_per_removal():
    first, _ = merge_config(before=merge_config(build_transport())[0])
    forgotten, _ = merge_config(before=first, removable_queues=["async"])
    second, _ = merge_config(before=merge_config(build_transport(), before=forgotten)[0])
    assert len({first.queues["async"].removal_token, second.queues["async"].removal_token, None}) == 3


def test_routed_orphan_is_not_removed():
    before, _ = merge_config(build_transport(), build_route())
    state, condition_failures = merge_config(build_route(), before=before, removable_queues=["async"])
    assert state.resolve().routing == {"shop.Order": ("async",)}
    assert condition_failures["orders"].reason == "TransportNotFound"


def test_moved_failure_transport_keeps_old_queue():
    shop = build_app(failureTransport="dead")
    before, _ = merge_config(shop, build_transport(), build_transport("dead"))
    state, _ = merge_config(shop, build_transport(), build_transport("dead", key="other"), before=before)
    assert get_queues(state) == {
        ("redis", "prod.async", False),
        ("redis", "prod.dead", True),
        ("amqp", "prod.dead", True),
    }


def test_moved_rabbitmq_queue_keeps_its_store():
    store = build_transport("state")
    before, _ = merge_config(store, build_transport(key="other", store="state"))
    after, _ = merge_config(store, build_transport(), before=before)
    (name,) = (name for name in after.resolve().work_transports if name.startswith("async-old-"))
    assert after.resolve().transports[name].store == "state"
