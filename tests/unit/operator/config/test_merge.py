from itertools import permutations

import pytest

from stampbus.config import ConfigSource
from stampbus_operator.config.applied import AppliedConfig, Rejection, to_yaml
from tests.support.operator.builders import (
    PASSWORD,
    REDIS,
    build_app,
    build_route,
    build_secret_source,
    build_transport,
    merge_config,
)


def test_merged_config_is_loadable_by_workers(tmp_path):
    buses = {"command.bus": {"middleware": ["validation"]}, "event.bus": {"allowNoHandlers": True}}
    state, condition_failures = merge_config(
        build_app(buses=buses, defaultBus="command.bus"),
        build_transport(retryStrategy={"maxRetries": 0, "multiplier": 3}, options={"redeliver_timeout": 7}),
        build_transport("shop-failures", name="failed"),
        build_transport("now", dsn="sync://"),
        build_route(messages=["shop.Order", "shop.events.*"]),
        build_route("also", transports=["now"]),
    )
    document, files = state.render_mounted_files()
    for name, content in {"stampbus.yaml": to_yaml(document), **files}.items():
        (tmp_path / name).write_text(content)

    config = ConfigSource(tmp_path / "stampbus.yaml").load()

    assert condition_failures == {}
    assert PASSWORD not in to_yaml(document) + repr(state)
    assert config.routing == {"shop.Order": ("now", "async"), "shop.events.*": ("async",)}
    assert config.buses["command.bus"].middleware == ("validation",)
    assert not config.buses["event.bus"].is_handler_required
    work = config.transports["async"]
    assert (work.spec.dsn.password, work.spec.options.redeliver_timeout) == (PASSWORD, 7)
    assert (work.retry.max_retries, work.retry.multiplier, work.failure_transport) == (0, 3, "failed")
    assert config.transports["failed"].spec.options.queue_name == "prod.shop-failures"


@pytest.mark.parametrize(
    ("dsn", "options", "queue"),
    [
        (REDIS, {}, "prod.async"),
        (f"{REDIS}/3", {}, "prod.async"),
        (REDIS, {"queue_name": "chosen"}, "chosen"),
        (f"{REDIS}/in-the-path", {}, "in-the-path"),
        (f"{REDIS}?queue_name=in-the-query", {}, "in-the-query"),
        ("postgresql+psycopg://u:p@db/shop", {}, "prod.async"),
    ],
)
def test_queue_name_defaults_to_namespace_and_resource(dsn, options, queue):
    state, _ = merge_config(build_transport(options=options), dsn=dsn)
    assert state.resolve().transports["async"].spec.options.queue_name == queue


def test_transport_features_are_copied():
    nightly = {"message": "shop.Report", "fields": {"note": None}, "cron": "0 3 * * *", "timezone": "Europe/Berlin"}
    work = build_transport(
        key="other", rateLimit={"limit": 5}, batch={"size": 7}, outbox="sql", schedules={"night": nightly}
    )
    resources = [work, build_transport("sql", key="database")]

    assert "store" in merge_config(*resources, database="postgresql://db/shop")[1]["async"].message
    state, condition_failures = merge_config(build_app(store="sql"), *resources, database="postgresql://db/shop")

    config = state.resolve()
    settings, schedule = config.transports["async"], config.schedules["async.night"]
    assert condition_failures == {}
    assert (settings.rate_limit.limit, settings.batch.size, settings.outbox, settings.store) == (5, 7, "sql", "sql")
    assert (schedule.transport, schedule.fields, str(schedule.timezone)) == ("async", {"note": None}, "Europe/Berlin")
    assert merge_config(before=state)[0].resolve().schedules == {}


def test_stored_oversized_cron_step_is_normalized_and_resource_rejected():
    state, _ = merge_config(build_transport(schedules={"digest": {"message": "shop.Digest", "cron": "*/60 * * * *"}}))
    stored = AppliedConfig.model_validate_json(state.model_dump_json().replace("*/60", "*/90"))
    resource = build_transport(schedules={"digest": {"message": "shop.Digest", "cron": "*/90 * * * *"}})
    after, condition_failures = merge_config(resource, before=stored)
    assert after == state
    assert "the step of '*/90'" in condition_failures["async"].message


def test_equivalent_dsn_orphans_no_queue():
    state, _ = merge_config(build_transport(), dsn="redis://broker")
    assert list(merge_config(build_transport(), dsn="redis://broker:6379/0", before=state)[0].queues) == ["async"]


def test_merge_is_order_independent():
    resources = [
        build_app(failureTransport="dead"),
        build_transport(failureTransport="dead"),
        build_transport("dead"),
        build_route(),
    ]
    for order in permutations(resources):
        state = None
        for count in range(1, len(order) + 1):
            state, condition_failures = merge_config(*order[:count], before=state)
        assert condition_failures == {}
        # A transport that came early had a failure queue of its own, which goes once it is seen to be empty.
        state, _ = merge_config(
            *order, before=state, removable_queues=[n for n, q in state.queues.items() if q.orphan_reason]
        )
        assert state.render_mounted_files() == merge_config(*resources)[0].render_mounted_files()


@pytest.mark.parametrize(
    ("changed", "reason", "expected_message"),
    [
        (build_transport(key="gone"), "SecretNotFound", "no such key"),
        (build_transport(options={"redeliver_timeout": 0}), "Invalid", "redeliver_timeout"),
        (build_transport(options={"queue_nam": "x"}), "Invalid", "Did you mean 'queue_name'"),
        (build_transport(options={"queue_type": "classic"}), "Invalid", "queue_type"),
        (build_transport(failureTransport="nowhere"), "TransportNotFound", "'nowhere'"),
        (build_transport(caFrom=build_secret_source("dsn")), "Invalid", "caFrom"),
        (build_transport(outbox="nowhere"), "TransportNotFound", "'nowhere'"),
        (build_transport(schedules={"a": {"message": "shop.A", "cron": "61 * * * *"}}), "Invalid", "cron"),
        (build_route(transports=["asynk"]), "TransportNotFound", "Did you mean 'async'"),
        (build_app(failureTransport="async"), "Invalid", "failure transport"),
        (build_app(defaultBus="nowhere"), "Invalid", "nowhere"),
    ],
)
def test_invalid_resource_is_reported_and_config_unchanged(changed, reason, expected_message):
    good = [build_app(), build_transport(), build_route()]
    before, _ = merge_config(*good)

    after, condition_failures = merge_config(
        *(changed if type(resource) is type(changed) else resource for resource in good), before=before
    )

    assert after == before
    assert list(condition_failures) == [changed.name]
    assert condition_failures[changed.name].reason == reason
    assert expected_message in condition_failures[changed.name].message


def test_invalid_resource_blocks_no_other_change():
    before, _ = merge_config(build_transport(), build_route())
    after, condition_failures = merge_config(
        build_transport(key="gone"), build_transport("mail"), build_route(transports=["mail"]), before=before
    )
    assert (list(condition_failures), after.routing) == (["async"], {"shop.Order": ["mail"]})


def test_name_conflict_keeps_existing_transport():
    older, newer = (
        build_transport("z", name="async"),
        build_transport("a", name="async", created="2031-01-01T00:00:00Z"),
    )
    assert merge_config(newer, older)[1]["a"].reason == "NameConflict"
    assert merge_config(newer, older, before=merge_config(newer)[0])[1]["z"].reason == "NameConflict"


def test_serial_increments_only_when_mounted_files_change():
    first, _ = merge_config(build_transport())
    same, _ = merge_config(build_transport(consumer={"maxReplicas": 3}), before=first)
    rotated, _ = merge_config(build_transport(), before=same, dsn="redis://:rotated@redis:6379")
    assert (same.serial, rotated.serial) == (first.serial, first.serial + 1)
    assert list(rotated.queues) == ["async"]


def test_rejected_buses_stay_excluded_until_next_generation():
    state = merge_config()[0].copy_with(rejection=Rejection(generation=2, error="unknown middleware 'audti'"))
    buses = {"bus": {"middleware": ["audti"]}}

    held, condition_failures = merge_config(build_app(2, buses=buses), before=state)
    retried, none = merge_config(build_app(3, buses=buses), before=held)

    assert (held.buses, condition_failures["shop"].reason) == ({}, "ConfigRejected")
    assert (retried.buses, retried.rejection, none) == ({"buses": buses}, None, {})


def test_applied_config_round_trips_through_json():
    state, _ = merge_config(build_transport(), build_route(), before=merge_config(build_transport(key="other"))[0])
    assert AppliedConfig.model_validate_json(state.model_dump_json()) == state


def test_ca_file_is_mounted_and_set_in_driver_option():
    pem = "-----BEGIN CERTIFICATE-----\nabc"
    state, _ = merge_config(build_transport(caFrom=build_secret_source("ca")), dsn="amqps://u:p@rabbitmq", ca=pem)
    document, files = state.render_mounted_files()
    assert files[document["transports"]["async"]["options"]["cacert"].removeprefix("/etc/stampbus/")] == pem


def test_claim_check_is_copied_and_credentials_are_rejected():
    claim_check = {"url": "s3://bucket/prefix", "threshold": "64K", "options": {"endpoint_url": "http://minio:9000"}}
    state, condition_failures = merge_config(build_transport(claimCheck=claim_check))
    assert (state.resolve().transports["async"].claim_check.threshold, condition_failures) == (64 * 1024, {})

    claim_check["options"] = {"client_kwargs": {"aws_secret_access_key": "value"}}
    assert "credential" in merge_config(build_transport(claimCheck=claim_check))[1]["async"].message
