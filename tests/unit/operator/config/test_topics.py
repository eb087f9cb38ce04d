from contextlib import closing

import pytest

from stampbus.config import ConfigSource
from stampbus_operator.config.applied import AppliedConfig, to_yaml
from stampbus_operator.monitors.transports import TransportMonitors
from tests.support.operator.builders import OTHER, PASSWORD, build_route, build_topic, build_transport, merge_config

SUBSCRIBER = build_transport(subscriptions={"events": ["orders.*"]})
ROUTE = build_route(transports=["events"])


def list_former_subscriptions(applied):
    stored = AppliedConfig.model_validate_json(applied.model_dump_json())
    return [
        (record.config.resolve().transports["events"].spec.dsn.scheme, record.queue_name, record.is_topic_moved)
        for record in stored.former_subscriptions.values()
    ]


def test_topics_and_send_only_transports_are_loadable_by_workers(tmp_path):
    applied, condition_failures = merge_config(
        SUBSCRIBER,
        build_transport("jobs", options={"result_ttl": 60, "on_ordered_failure": "continue"}),
        build_transport("shipping", sendOnly=True, options={"queue_name": "logistics.async"}),
        build_topic("shop-events", name="events"),
        build_topic("audit", key="other", store="async", options={"topic_name": "company.audit"}),
        build_route(transports=["events", "audit", "shipping"]),
    )
    document, files = applied.render_mounted_files()
    for name, content in {"stampbus.yaml": to_yaml(document), **files}.items():
        (tmp_path / name).write_text(content)

    config = ConfigSource(tmp_path / "stampbus.yaml").load()

    assert condition_failures == {}
    assert PASSWORD not in to_yaml(document) + repr(applied)
    options = config.transports["jobs"].spec.options
    assert (options.result_ttl, options.on_ordered_failure) == (60, "continue")
    assert config.transports["async"].subscriptions == {"events": ("orders.*",)}
    assert {name: item.spec.options.queue_name for name, item in config.transports.items() if item.is_external} == {
        "events": "stampbus.topic.prod.events",
        "audit": "stampbus.topic.company.audit",
        "shipping": "logistics.async",
    }


@pytest.mark.parametrize(
    ("resource", "reason", "expected_message"),
    [
        (build_transport("bad", subscriptions={"event": ["*"]}), "TopicNotFound", "Did you mean 'events'"),
        (build_transport("bad", key="other", subscriptions={"events": ["*"]}), "Invalid", "its topic's broker"),
        (build_transport("bad", subscriptions={"events": ["%env(HOME)%"]}), "Invalid", "cannot be used"),
        (build_transport("bad", sendOnly=True), "Invalid", "options.queue_name"),
        (build_topic("bad", key="other"), "Invalid", "has no store"),
        (build_topic("bad", store="absent"), "TransportNotFound", "absent"),
        (build_topic("bad", dsn="redis://localhost"), "Invalid", "not localhost"),
        (build_topic("bad", options={"ssl_ca_certs": "/etc/passwd"}), "Invalid", "no option"),
        (build_topic("bad", options={"topic_name": ""}), "Invalid", "topic_name"),
        (build_topic("bad", name="events"), "NameConflict", "already has the name"),
        (build_topic("bad", name="async"), "Invalid", "same name"),
    ],
)
def test_invalid_resource_changes_nothing(resource, reason, expected_message):
    before, _ = merge_config(SUBSCRIBER, build_topic())
    after, condition_failures = merge_config(SUBSCRIBER, build_topic(), resource, before=before)
    assert (list(condition_failures), condition_failures["bad"].reason, after) == (["bad"], reason, before)
    assert expected_message in condition_failures["bad"].message


def test_deleted_topic_stays_configured_while_it_is_named():
    applied, _ = merge_config(SUBSCRIBER, build_topic(), ROUTE)
    applied, condition_failures = merge_config(SUBSCRIBER, ROUTE, before=applied)
    assert {name: failure.reason for name, failure in condition_failures.items()} == {
        "async": "TopicNotFound",
        "orders": "TransportNotFound",
    }
    assert (applied.resolve().topics, applied.former_subscriptions) == (["events"], {})

    applied, _ = merge_config(build_transport(), before=applied)
    assert (applied.topics, list_former_subscriptions(applied)) == ({}, [("redis", "prod.async", False)])


@pytest.mark.parametrize(
    "transports",
    [[], [build_transport()], [build_transport(subscriptions={"events": ["*"]}, options={"queue_name": "renamed"})]],
)
def test_subscription_without_resource_is_recorded_for_removal(transports):
    before, _ = merge_config(SUBSCRIBER, build_topic())
    after, _ = merge_config(*transports, build_topic(), before=before)
    assert list_former_subscriptions(after) == [("redis", "prod.async", False)]


def test_topic_and_subscriber_change_broker_together():
    before, _ = merge_config(SUBSCRIBER, build_topic())
    moved = {"dsn": "postgresql://postgres/bus"}
    after, condition_failures = merge_config(
        SUBSCRIBER, build_topic(), build_transport("invalid", options={"timeout": -1}), before=before, **moved
    )
    assert list(condition_failures) == ["invalid"]
    assert after.topics["events"].dsn == after.queues["async"].dsn == moved["dsn"]
    assert list_former_subscriptions(after) == [("redis", "prod.async", True)]


def test_former_subscription_on_rabbitmq_keeps_its_store():
    resources = build_transport("state"), build_topic(dsn=OTHER.replace(f"shop:{PASSWORD}@", ""), store="state")
    subscriber = build_transport(key="other", store="state", subscriptions={"events": ["*"]})
    before, _ = merge_config(*resources, subscriber)
    assert list_former_subscriptions(merge_config(before=before)[0]) == [("amqp", "prod.async", False)]


def test_topic_and_transport_can_replace_each_other():
    applied, _ = merge_config(build_transport("events"), ROUTE)
    applied, condition_failures = merge_config(build_topic(), ROUTE, before=applied)
    assert (condition_failures, applied.resolve().topics) == ({}, ["events"])
    assert [queue.orphan_reason for queue in applied.queues.values()] == ["moved"]
    applied, condition_failures = merge_config(build_transport("events"), ROUTE, before=applied)
    assert (condition_failures, applied.topics, list(applied.queues)) == ({}, {}, ["events"])


def test_failure_actions_can_reach_topics_and_send_only_transports():
    applied, _ = merge_config(build_topic(), build_transport(sendOnly=True, options={"queue_name": "logistics.async"}))
    with closing(TransportMonitors("prod", pytest.fail)) as monitors:
        monitors.apply_config(applied)
        endpoints = monitors.get_failures("failed")._endpoints
        assert {name: str(endpoint.spec.dsn.hosts[0].name) for name, endpoint in endpoints.items()} == {
            "async": "redis.prod.svc",
            "events": "redis.prod.svc",
        }
        assert monitors.queue_monitors == {}


def test_deleted_send_only_transport_leaves_no_orphan():
    before, _ = merge_config(build_transport(sendOnly=True, options={"queue_name": "logistics.async"}))
    assert merge_config(before=before)[0].queues == {}
