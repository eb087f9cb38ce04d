from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from stampbus.config import resolve_config
from stampbus.config.yaml_loader import parse_yaml
from stampbus.errors import ConfigError
from stampbus_operator.cli.commands import cli
from stampbus_operator.cli.render import render_config
from tests.support.operator.builders import build_app, build_route, build_topic, build_transport

ROOT = Path(__file__).parents[4]
SHOP = (ROOT / "manifests/example/shop.yaml").read_text()


def render_manifest(tmp_path, text, app=None):
    (tmp_path / "shop.yaml").write_text(text)
    return yaml.safe_load(render_config(tmp_path, app, "prod", in_memory=False))


@pytest.mark.parametrize("command", ["", "run", "render", "crds"])
def test_help_is_ascii_within_80_columns(command):
    result = CliRunner().invoke(cli, [*command.split(), "--help"], terminal_width=80)
    assert result.exit_code == 0
    assert max(map(len, result.output.splitlines())) <= 80
    assert result.output.isascii()


def test_output_matches_config_map(tmp_path):
    config = render_manifest(
        tmp_path, SHOP.replace("  retryStrategy:", "  options: {queue_type: classic}\n  retryStrategy:")
    )
    assert config["transports"]["async"]["dsn"] == "%file(async.dsn)%"
    assert config["transports"]["async"]["options"] == {"queue_name": "prod.async", "queue_type": "classic"}
    assert config["routing"]["shop.events.*"] == ["async"]


@pytest.mark.parametrize("in_memory", [False, True])
def test_placeholder_dsns_suit_topics_and_outboxes(tmp_path, in_memory):
    resources = [
        build_app(),
        build_topic(store="state", outbox="outbox"),
        build_transport(store="state", subscriptions={"events": ["*"]}),
        build_transport("state"),
        build_transport("outbox"),
        build_route(transports=["events"]),
    ]
    documents = [
        {"apiVersion": "stampbus.io/v1alpha1", "kind": type(item).__name__, **item.to_json()} for item in resources
    ]
    (tmp_path / "shop.yaml").write_text(yaml.safe_dump_all(documents))
    config = yaml.safe_load(render_config(tmp_path, None, "prod", in_memory=in_memory))
    assert config["topics"]["events"]["options"] == {"topic_name": "prod.events"}
    if in_memory:
        assert resolve_config(config).topics == ["events"]


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("transports: [async]", "transports: [asynk]", "MessageRoute orders: .*Did you mean 'async'"),
        ("maxRetries", "max_retries", "shop.yaml: MessageTransport.spec.retryStrategy.max_retries"),
        ("minReplicas: 0", "minReplicas: 9", "minReplicas must not exceed maxReplicas"),
        ("  dsnFrom:", "  dsn: redis://redis\n  dsnFrom:", "give dsn or dsnFrom"),
        ("kind: MessageRoute", "kind: MesageRoute", "Did you mean 'MessageRoute'"),
        ("kind: MessageApp", "kind: [", r"shop.yaml: line \d+: expected ','"),
        ("transports: [async]", "transports: [async]\n  transports: []", "line .*'transports' appears twice"),
        ("  transports: [async]", "\ttransports: [async]", "spaces, not tabs"),
        ("transports: [async]", "transports: !!set {async}", "the tag !!set is not supported"),
        ("transports: [async]", "transports: &cycle [*cycle]", "more than 500,000 values"),
        ("kind: MessageRoute", "kind: List\nitems: [shop]", "shop.yaml: the `items` of a List"),
        ("maxRetries: ", "maxRetries: 01", r"retryStrategy\.maxRetries: kubectl reads the unquoted 01"),
        ("  dsnFrom:", "  schedules: {a: {message: m, every: 9, fields: {land: NO}}}\n  dsnFrom:", "unquoted NO"),
        ("  dsnFrom:", "  options: {queue_name: '%kernel.environment%'}\n  dsnFrom:", "%parameter%"),
        ("app: shop\n  messages", "app: shpo\n  messages", "MessageRoute orders: there is no MessageApp shpo"),
    ],
)
def test_invalid_manifest_error_names_cause(tmp_path, old, new, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        render_manifest(tmp_path, SHOP.replace(old, new))


def test_rendered_fields_keep_manifest_values(tmp_path):
    fields = "{cutoff: 17:30, day: 2027-01-01, code: '010', country: 'NO', ratio: 0.50, pattern: '%smith%'}"
    schedules = f"  schedules: {{close: {{message: m, every: 9, catchUp: no, fields: {fields}}}}}\n  dsnFrom:"
    unrelated = "\n---\nkind: ConfigMap\ndata: {release: 2026-13-01, mode: 0644}\n"
    (tmp_path / "shop.yaml").write_text(SHOP.replace("  dsnFrom:", schedules, 1) + unrelated)
    document = parse_yaml(render_config(tmp_path, None, "prod", in_memory=True).encode())
    schedule = resolve_config(document).schedules["async.close"]
    expected = {"cutoff": "17:30", "day": "2027-01-01", "code": "010", "country": "NO", "ratio": 0.5}
    assert (schedule.fields, schedule.catch_up) == (expected | {"pattern": "%smith%"}, False)


def test_multiple_apps_require_app_option(tmp_path):
    both = f"{SHOP}---\n{SHOP.replace('shop', 'blog')}"
    with pytest.raises(ConfigError, match="prod/shop, prod/blog"):
        render_manifest(tmp_path, both)
    assert "blog.events.*" in render_manifest(tmp_path, both, app="blog")["routing"]
