"""examples/zset_transport, built and installed as a distribution."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.integration.examples.programs import EXAMPLES
from tests.support.project import Project

SOURCE_DIRECTORY = EXAMPLES / "zset_transport"
MANIFESTS = """\
apiVersion: stampbus.io/v1alpha1
kind: MessageApp
metadata: {name: shop}
spec: {image: shop, entrypoint: "shop:app"}
---
apiVersion: stampbus.io/v1alpha1
kind: MessageTransport
metadata: {name: async}
spec: {app: shop, dsn: "zset://broker"}
"""


def run_program(*command, env=None, cwd=None):
    return subprocess.run(command, env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True, timeout=170)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The environment variables with which a process finds the installed distribution."""
    target = tmp_path_factory.mktemp("site-packages")
    options = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    result = run_program(sys.executable, "-m", "pip", "install", *options, "--target", target, SOURCE_DIRECTORY)
    assert result.returncode == 0, result.stderr
    return {"PYTHONPATH": str(target)}


@pytest.fixture
def dsn(redis_server):
    return redis_server.dsn.replace("redis://", "zset://")


def test_source_is_under_200_lines():
    assert len((SOURCE_DIRECTORY / "stampbus_zset.py").read_text().splitlines()) < 200


def test_passes_shipped_contract(environment, dsn):
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", SOURCE_DIRECTORY]
    result = run_program(*command, env=environment | {"ZSET_DSN": dsn})
    assert result.returncode == 0, result.stdout
    skip_reasons = set(re.findall(r"^SKIPPED .* (\w+)$", result.stdout, re.MULTILINE))
    assert skip_reasons == {"SupportsJobs", "SupportsKeys", "SupportsPause", "SupportsSetup", "SupportsStore"}


def test_cli_dispatches_consumes_and_counts(environment, dsn, queue_name, tmp_path, monkeypatch):
    project = Project(tmp_path)
    transport = {"dsn": dsn, "options": {"queue_name": queue_name}, "retry_strategy": {"max_retries": 1, "delay": 10}}
    (tmp_path / "stampbus.yaml").write_text(yaml.safe_dump({"transports": {"async": transport}}))
    assert "unknown scheme 'zset'" in project.run("stats", status=78).stderr

    monkeypatch.setenv("PYTHONPATH", environment["PYTHONPATH"])
    for number in (1, -1):
        project.run("dispatch", "shop.Order", f'{{"number": {number}}}', "--transport", "async")
    counts = {"ready": 2, "in_flight": 0, "delayed": 0, "parked": 0, "blocked_keys": 0}
    assert project.run_json("stats") == {"async": counts}
    project.run("consume", "async", "--app", "shop:app", "--limit", "3", "--sleep", "0.05")
    assert project.read_lines("started") == ["1"]
    assert {name: depth["ready"] for name, depth in project.run_json("stats").items()} == {
        "async": 0,
        "async_failed": 1,
    }
    assert "mailbox full" in project.run("failed", "show").stdout


def test_operator_renders_scheme_only_if_installed(environment, tmp_path):
    (tmp_path / "shop.yaml").write_text(MANIFESTS)
    command = [Path(sys.executable).with_name("stampbus-operator"), "render", tmp_path]
    assert "must be installed with the operator" in run_program(*command).stderr
    result = run_program(*command, env=environment)
    assert result.returncode == 0, result.stderr
    assert yaml.safe_load(result.stdout)["transports"]["async"]["dsn"] == "%file(async.dsn)%"
