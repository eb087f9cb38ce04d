import os

import pytest

from stampbus import App, ConfigError
from stampbus.config.files import MAX_FILE_BYTES
from tests.support.apps.simple import Order, get_depth
from tests.support.polling import wait_until

YAML = """\
# The shop's queues
failure_transport: dead
transports:
  async: {dsn: 'in-memory://?timeout=3', options: {queue_name: café, timeout: 9}}
  dead: 'in-memory://'
routing:
  shop.events.*: async
"""


@pytest.fixture(autouse=True)
def isolate_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("STAMPBUS_CONFIG", raising=False)


@pytest.fixture
def load_config(tmp_path):
    def load_config(content):
        (tmp_path / "stampbus.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return App().reloader.config

    return load_config


def test_stampbus_config_overrides_default_file_and_both_are_optional(tmp_path, monkeypatch, load_config):
    assert App().reloader.config.transports == {}
    assert load_config("revision: here").revision == "here"
    monkeypatch.setenv("STAMPBUS_CONFIG", "other.yaml")
    with pytest.raises(ConfigError, match=r"cannot read .*other\.yaml"):
        App()
    (tmp_path / "other.yaml").write_text("revision: other")
    assert App().reloader.config.revision == "other"
    assert App(tmp_path / "stampbus.yaml").reloader.config.revision == "here"


@pytest.mark.parametrize(
    "content",
    [
        YAML,
        YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        YAML.encode("utf-16"),
        f"---\n{YAML}---\n",
        "framework:\n  messenger:\n    " + YAML.replace("\n", "\n    "),
    ],
    ids=["plain", "windows", "utf-16", "markers", "symfony wrapper"],
)
def test_encoding_line_endings_and_wrappers_do_not_change_config(load_config, content):
    config = load_config(content)
    options = config.transports["async"].spec.options
    assert (options.queue_name, options.timeout, config.routing) == ("café", 3, {"shop.events.*": ("async",)})


def test_empty_file_loads_with_warning(load_config, caplog):
    assert load_config("# Nothing yet\n").transports == {}
    assert "is empty, so every message is handled synchronously" in caplog.text


def test_defaults_match_symfony(load_config):
    config = load_config("transports: {async: 'in-memory://'}")
    settings = config.transports["async"]
    retry = {"max_retries": 3, "delay": 1000, "multiplier": 2, "max_delay": 0, "jitter": 0.1, "service": None}
    assert (config.default_bus, settings.retry.model_dump()) == ("messenger.bus.default", retry)
    assert (settings.spec.options.queue_name, settings.spec.options.unknown_type_grace) == ("async", 300)


@pytest.mark.parametrize(
    ("transport_setting", "global_setting", "other_names", "expected"),
    [
        ("x", "y", ["x", "y", "failed"], "x"),
        (None, "y", ["y", "failed"], "y"),
        (None, None, ["failed"], "failed"),
        (None, None, [], "async_failed"),
    ],
)
def test_failure_transport_precedence(transport_setting, global_setting, other_names, expected):
    transports = {"async": {"dsn": "in-memory://", "failure_transport": transport_setting}} | dict.fromkeys(
        other_names, "in-memory://"
    )
    config = App({"transports": transports, "failure_transport": global_setting}).reloader.config
    assert config.transports["async"].failure_transport == expected


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("transport: {}", "unknown key 'transport'. Did you mean 'transports'"),
        ("transports: {a: {dsn: 'sync://', retry_strategy: {max_retry: 1}}}", "a.retry_strategy.*'max_retries'"),
        ("transports: {a: {dsn: 'sync://', retry_strategy: {jitter: 2}}}", r"transports\.a\.retry_strategy\.jitter"),
        ("transports: {a: 'rediz://localhost'}", r"transports\.a\.dsn.*Did you mean 'redis"),
        ("transports: {a: 'in-memory://?queue=x'}", r"transports\.a\.options.*Did you mean 'queue_name'"),
        ("transports: {a: 'redis://h?timeout=1e7'}", r"transports\.a\.options\.timeout.*86400"),
        ("transports: {async: 'in-memory://'}\nrouting: {x.Y: asink}", r"routing\.x\.Y.*Did you mean 'async'"),
        ("transports: {dead: 'in-memory://'}\nfailure_transport: deaf", "failure_transport.*Did you mean 'dead'"),
        ("transports: {a: 'sqlite:///a.db', failed: 'in-memory://'}", "failures would be lost"),
        ("transports: {a: 'sqlite:///a.db', failed: 'sqlite:///./a.db?queue_name=a'}", "the same queue"),
        ("buses: {a: , b: }", "default_bus: required with several buses"),
        ("routing:\n  x.Y: []\n  x.Y: []", "line 3: 'x.Y' appears twice"),
        ("routing:\n  *: async", "line 2.*Put quotes"),
        ("transports:\n  a: %env(DSN)%", "line 2.*Put quotes"),
        ("transports:\n\ta: x", "line 2.*spaces, not tabs"),
        ("revision:\xa0x\nrouting: {}", "line 2.*plain space follows each colon"),
        ("transports: {a: '%env(STAMPBUS_UNSET)%'}", r"transports\.a: the environment variable STAMPBUS_UNSET"),
        ("transports: {a: '%env(key:dsn:json:DSN)%'}", r"processor 'key' is not supported.*%env\(NAME\)%"),
        ("transports: {a: '%file(missing)%'}", r"transports\.a: cannot read .*missing"),
        ("revision: a\n---\nrevision: b", "several YAML documents"),
        ("revision: café".encode("latin-1"), "not UTF-8"),
        ("- a", "expected a mapping"),
        ("a: &a [*a]", "more than 500,000 values"),
        pytest.param("#" * (MAX_FILE_BYTES + 1), "larger than 4 MiB", id="too large"),
    ],
)
def test_invalid_config_error_names_file_and_key(load_config, content, reason):
    with pytest.raises(ConfigError, match=rf"stampbus\.yaml.*{reason}"):
        load_config(content)


def test_same_queue_name_in_two_redis_databases_is_accepted():
    app = App({"transports": {"async": "redis://host/jobs", "failed": "redis://host/jobs?dbindex=1"}})
    assert app.reloader.config.failure_transports == ["failed"]


def load_work_and_failure_transports(work_dsn, failure_dsn):
    dsns = {"async": work_dsn, "failed": failure_dsn}
    transports = {name: {"dsn": dsn, "options": {"queue_name": "orders"}} for name, dsn in dsns.items()}
    return App({"transports": transports}).reloader.config


@pytest.mark.parametrize(
    ("work_dsn", "failure_dsn"),
    [
        ("redis://broker", "REDIS://Broker.:6379/0"),
        ("redis://broker/2", "rediss://user:secret@%62roker/?dbindex=2"),
        ("redis://broker", "redis://broker/orders/shop"),
        ("redis://one,two", "redis://two:6379,three"),
        ("redis://one?sentinel_master=main", "redis://one:26379?redis_sentinel=main"),
        ("redis://localhost", "redis://[0:0:0:0:0:0:0:1]"),
        ("amqp://broker", "amqps://broker:5671/%2F/orders"),
        ("amqp://broker/shop", "amqp://broker:5672/sh%6Fp/"),
        ("amqp://", "amqp://127.0.0.1/"),
        ("postgres://db/shop", "postgresql+psycopg://db:5432/shop/?table_name=stampbus_messages"),
        ("postgresql://shop@db", "postgresql://admin@db/shop"),
        ("postgresql:///shop?host=/run/postgresql/", "postgresql://%2Frun%2Fpostgresql/shop"),
        ("sqlite:///bus.db", "sqlite:///data/../%62us.db?table_name=STAMPBUS_MESSAGES"),
        ("sqlite:///data/bus.db", "sqlite:///link/bus.db"),
    ],
)
def test_equivalent_dsns_are_rejected_as_same_queue(tmp_path, work_dsn, failure_dsn):
    (tmp_path / "data").mkdir()
    (tmp_path / "link").symlink_to("data")
    with pytest.raises(ConfigError, match=r"transports\.failed: the same queue as 'async'"):
        load_work_and_failure_transports(work_dsn, failure_dsn)


@pytest.mark.parametrize(
    ("work_dsn", "failure_dsn"),
    [
        ("redis://broker", "redis://broker:6380"),
        ("redis://broker", "redis://broker/1"),
        ("redis://broker", "amqp://broker"),
        ("redis://127.0.0.1", "redis://127.0.0.2"),
        ("redis://one?sentinel_master=main", "redis://one?sentinel_master=other"),
        ("amqp://broker/shop", "amqp://broker/Shop"),
        ("postgresql://db/shop", "postgresql://db/shop?table_name=Stampbus_messages"),
        ("postgresql://one@db", "postgresql://two@db"),
        ("postgresql:///shop?host=/run/one", "postgresql:///shop?host=/run/two"),
        ("sqlite:///one.db", "sqlite:///two.db"),
    ],
)
def test_same_queue_name_at_different_addresses_is_accepted(work_dsn, failure_dsn):
    assert load_work_and_failure_transports(work_dsn, failure_dsn).failure_transports == ["failed"]


def test_environment_variables_are_case_sensitive_and_named_in_errors(monkeypatch):
    monkeypatch.setenv("stampbus_config", "missing.yaml")
    monkeypatch.setenv("STAMPBUS_CONFIG", "")
    assert App().reloader.path is None
    monkeypatch.setenv("STAMPBUS_LOG_LEVEL", "loud")
    with pytest.raises(ConfigError, match="STAMPBUS_LOG_LEVEL: Input should be 'debug'"):
        App()


def test_placeholders_are_not_expanded_recursively(load_config, tmp_path, monkeypatch):
    monkeypatch.setenv("WORD", "a/b %env(WORD)%")
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbfs3\r\n")
    config = load_config("revision: '%env(WORD)%|%env(urlencode:WORD)%|%file(secret)%|%%env(WORD)%'")
    assert config.revision == "a/b %env(WORD)%|a%2Fb%20%25env%28WORD%29%25|s3|%env(WORD)%"


def test_doctrine_default_resolves_to_database_url(load_config, tmp_path, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", f"sqlite:///{tmp_path}/shop.db")
    spec = load_config("transports: {a: 'doctrine://default?queue_name=q'}").transports["a"].spec
    assert (str(spec.dsn), spec.options.queue_name) == (f"sqlite:///{tmp_path}/shop.db", "q")


@pytest.mark.parametrize(
    "content",
    [
        "transports: {a: 'rediz://u:hunter2-pw@localhost'}",
        "transports: {a: 'redis://u:hunter2-pw/x@localhost'}",
        "transports: {a: 'redis://u:hunter2-pw@localhost' oops",
        "transports: {a: {dns: 'redis://u:hunter2-pw@localhost'}}",
    ],
)
def test_config_error_omits_password(load_config, content):
    with pytest.raises(ConfigError) as error_info:
        load_config(content)
    assert "hunter2" not in str(error_info.value)


def test_config_repr_omits_password(load_config):
    assert "hunter2" not in repr(load_config("transports: {a: 'redis://u:hunter2-pw@localhost'}"))


@pytest.mark.parametrize("dsn", ["sqlite:///my%20bus.db", "%env(DATABASE_URL)%", "doctrine://default"])
def test_sqlite_path_is_relative_to_config_directory(tmp_path, monkeypatch, dsn):
    monkeypatch.setenv("DATABASE_URL", "sqlite:///my%20bus.db")
    config_directory = tmp_path / os.fsdecode(b"50%41 #?\xff")
    for directory in (config_directory, tmp_path / "web", tmp_path / "worker"):
        directory.mkdir()
    (config_directory / "stampbus.yaml").write_text(f"transports: {{async: '{dsn}'}}\nrouting: {{'*': async}}")
    monkeypatch.setenv("STAMPBUS_CONFIG", f"../{config_directory.name}/stampbus.yaml")
    monkeypatch.chdir(tmp_path / "web")
    App().dispatch(Order())
    monkeypatch.chdir(tmp_path / "worker")
    assert get_depth(App()).ready == 1
    assert list(tmp_path.glob("*/*.db")) == [config_directory / "my bus.db"]


@pytest.mark.parametrize("config_form", ["file", "dict"])
def test_chdir_after_load_does_not_change_paths(tmp_path, monkeypatch, config_form):
    config = {"transports": {"async": "sqlite:///bus.db"}, "routing": {"*": "async"}}
    (tmp_path / "stampbus.yaml").write_text(str(config))
    app = App(config if config_form == "dict" else None)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    if config_form == "file":
        (tmp_path / "stampbus.yaml").write_text(str(config | {"revision": "reloaded"}))
        wait_until(lambda: app.reloader.get_runtime().config.revision == "reloaded")
    app.dispatch(Order())
    assert list(tmp_path.rglob("*.db")) == [tmp_path / "bus.db"]


@pytest.mark.parametrize(
    ("scheme", "option"), [("rediss", "ssl_ca_file"), ("amqps", "cacert"), ("postgresql", "sslrootcert")]
)
def test_tls_paths_are_relative_to_config_directory(tmp_path, scheme, option):
    (tmp_path / "etc").mkdir()
    transports = {
        "relative": f"{scheme}://localhost?{option}=tls/ca.pem",
        "absolute": {"dsn": f"{scheme}://localhost", "options": {option: f"{tmp_path}/ca.pem"}},
    }
    (tmp_path / "etc/stampbus.yaml").write_text(str({"transports": transports}))
    settings = App("etc/stampbus.yaml").reloader.config.transports
    files = [getattr(settings[name].spec.options, option) for name in transports]
    assert files == [tmp_path / "etc/tls/ca.pem", tmp_path / "ca.pem"]


def test_sslrootcert_system_is_not_resolved_as_path(load_config):
    config = load_config("transports: {a: 'postgresql://localhost/shop?sslrootcert=system'}")
    assert config.transports["a"].spec.options.sslrootcert == "system"
