"""Files in Symfony's layout: environments, parameters, processors and the keys that only PHP has."""

import pytest

from stampbus import App, ConfigError
from stampbus.transports.sql import get_sqlite_path

MESSENGER_YAML = r"""
parameters:
    env(RETRY_COUNT): '5'
    app.queue: 'orders_%kernel.environment%'
framework:
    secret: '%env(UNSET_SECRET)%'
    serializer: {enabled: true}
    scheduler: {enabled: true}
    messenger:
        reset_on_message: true
        failure_transport: failed
        default_bus: command.bus
        buses:
            command.bus:
                middleware: [validation, {doctrine_transaction: [default]}]
            event.bus: []
        transports:
            async:
                dsn: '%env(MESSENGER_TRANSPORT_DSN)%'
                options: {use_notify: true, check_delayed_interval: 60000, queue_name: '%app.queue%'}
                retry_strategy: {max_retries: '%env(int:RETRY_COUNT)%'}
            failed: 'doctrine://default?queue_name=failed'
        routing:
            App\Message\Order: {senders: [async]}
when@dev:
    framework:
        messenger:
            transports:
                async: {retry_strategy: {delay: 1}}
                failed: '%env(UNSET_DSN)%'
when@test:
    framework:
        test: true
        messenger:
            transports:
                async: 'in-memory://?serialize=true'
            routing:
"""


@pytest.fixture
def load_config(tmp_path, monkeypatch):
    path = tmp_path / "50%41 ?" / "config/packages/messenger.yaml"
    path.parent.mkdir(parents=True)
    monkeypatch.delenv("APP_ENV", raising=False)
    monkeypatch.setenv("MESSENGER_TRANSPORT_DSN", "doctrine://default?auto_setup=0")
    monkeypatch.setenv("DATABASE_URL", "sqlite:///%kernel.project_dir%/var/data.db")

    def load_text(text, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        path.write_text(text)
        return App(path).reloader.config

    return load_text


def test_symfony_file_loads_without_inactive_when_blocks(load_config, tmp_path):
    config = load_config(MESSENGER_YAML, APP_ENV="prod")
    transport = config.transports["async"]
    assert get_sqlite_path(transport.spec.dsn) == tmp_path / "50%41 ?/var/data.db"
    assert (transport.spec.options.queue_name, transport.spec.options.auto_setup) == ("orders_prod", False)
    assert (transport.retry.max_retries, transport.retry.delay) == (5, 1000)
    assert config.buses["command.bus"].middleware == ("validation", "doctrine_transaction")


def test_when_block_of_app_env_is_merged(load_config):
    config = load_config(MESSENGER_YAML, APP_ENV="test", RETRY_COUNT="2")
    assert (config.transports["async"].spec.dsn.scheme, config.transports["async"].retry.max_retries) == (
        "in-memory",
        2,
    )
    assert config.routing == {r"App\Message\Order": ("async",)}
    retry = load_config(MESSENGER_YAML, APP_ENV="dev", UNSET_DSN="sqlite:///failed.db").transports["async"].retry
    assert (retry.max_retries, retry.delay) == (2, 1)


def test_unset_app_env_skips_only_test_block(load_config):
    assert load_config("revision: base\nwhen@test: {revision: test}").revision == "base"
    with pytest.raises(ConfigError, match="when@dev: set the environment variable APP_ENV"):
        load_config(MESSENGER_YAML)


def test_default_serializer_skips_sql_transports(load_config):
    config = load_config("""
        serializer:
          default_serializer: messenger.transport.symfony_serializer
          symfony_serializer: {format: json, context: {}}
        transports: {shared: 'redis://host', own: {dsn: 'redis://host', serializer: native}, failed: 'sqlite:///a.db'}
    """)
    serializers = {name: transport.spec.serializer for name, transport in config.transports.items()}
    assert serializers == {"shared": "symfony", "own": "native", "failed": "native"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("%name%-%db_host%/%env(PADDED)%", "shop-db/ 12 "),
        ("prefix%name%s", "prefixshops"),
        ("%%2f 100%% %%name%% %%env(PADDED)%%", "%2f 100% %name% %env(PADDED)%"),
        *((text, text) for text in ("%2f%C3%A9.x%20", "caf%c3%a9_%ab", "p%ss%word", "5% of 10%")),
        ("%C3%A9_%env(trim:PADDED)%", "%C3%A9_12"),
        ("%env(int:PADDED)%,%env(float:PADDED)%,%env(bool:FLAG)%,%env(not:FLAG)%", "12,12.0,true,false"),
        ("%env(base64:ENCODED)%", "a/b"),
        ("%env(urlencode:base64:ENCODED)%", "a%2Fb"),
        ("%env(default:name:UNSET)%,%env(default::UNSET)%,%env(default:name:FLAG)%", "shop,,on"),
        ("%env(resolve:TEMPLATE)% %env(TEMPLATE)%", "shop! %name%!"),
        ("%env(file:SECRET_FILE)%", "secret"),
    ],
)
def test_parameters_and_processors_are_expanded(load_config, tmp_path, text, expected):
    (tmp_path / "secret").write_text("secret\n")
    variables = {"PADDED": " 12 ", "FLAG": "on", "ENCODED": "YS9i", "TEMPLATE": "%name%!"}
    content = f"parameters: {{name: shop, db_host: db}}\nrevision: '{text}'"
    assert load_config(content, SECRET_FILE=str(tmp_path / "secret"), **variables).revision == expected


def test_schedule_fields_are_free_text(load_config):
    texts = ["%smith%", "%d.%m.%Y", "100%%", "%first_name%"]
    config = load_config(f"""
        parameters: {{regions: [eu, us]}}
        transports: {{a: 'in-memory://'}}
        schedules: {{s: {{message: m, every: 1, fields: {{texts: {texts}, regions: '%regions%'}}}}}}
    """)
    assert config.schedules["s"].fields == {"texts": texts, "regions": ["eu", "us"]}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("transports: {a: 'sqlite:///%kernel.cache_dir%/a.db'}", r"transports\.a: the parameter %kernel\.cache_dir%"),
        ("transports: {a: 'redis://%host%:6379'}", "%host% is not defined. Define it under `parameters:`"),
        ("transports: {a: '%database_url%'}", "%database_url% is not defined"),
        ("transports: {a: '%env(DATABASE_URL)%'}", r"%kernel\.project_dir% .*%env\(resolve:NAME\)%"),
        ("revision: '%kernel.environment%'", "APP_ENV"),
        ("revision: '%env(int:DATABASE_URL)%'", "the value of DATABASE_URL is not valid for the processor 'int'$"),
        ("parameters: {a: '%b%', b: '%a%'}\nrevision: '%a%'", "'a' refers to itself"),
        ("parameters: {a: [1]}\nrevision: 'x%a%'", "cannot be part of a string"),
        ("framework: {mesenger: {}}", "unknown key 'mesenger'. Did you mean 'messenger'"),
        ("framework: {messenger: {}, routing: {}}", "'routing' is at the same level as 'messenger'"),
        ("framework: {messenger: {}}\nschedules: {}", "'schedules' is at the same level as 'framework'"),
        ("framework: {messenger: {}}\nimports: [{resource: a.yaml}]", "'imports'. Other files are not read"),
        ("stop_worker_on_signals: [SIGUSR1]", "'stop_worker_on_signals'. Remove it"),
        ("serializer: {symfony_serializer: {format: xml}}", r"symfony_serializer\.format.*'json'"),
        ("serializer: {symfony_serializer: {context: {groups: [a]}}}", "Remove groups"),
        ("transports: {a: {dsn: 'redis://h', serializer: App\\Codec}}", r"a\.serializer.*Write 'native'"),
        ("transports: {a: {dsn: 'redis://h', rate_limiter: api}}", "'rate_limiter'. Write `rate_limit"),
        ("transports: {a: 'amqp://h?exchange[name]=x'}", r"'exchange\[name\]'.*`queue_name`"),
        ("transports: {a: 'mysql://h/shop'}", "'mysql'. The SQL transport supports"),
        ("transports: {a: 'doctrine://legacy'}", "write its postgresql://"),
        ("routing: {A: {senders: [], send_and_handle: true}}", "unknown key 'send_and_handle'"),
        ("buses: {a: {middleware: [{doctrine_transaction: [legacy]}]}}", "Write `- doctrine_transaction`"),
        ("buses: {a: {middleware: [{id: audit, arguments: [1]}]}}", "Write `- audit`"),
    ],
)
def test_unsupported_syntax_error_names_replacement(load_config, text, reason):
    with pytest.raises(ConfigError, match=reason):
        load_config(text)


def test_php_only_middleware_error_has_hint():
    with pytest.raises(ConfigError, match=r"'router_context'\. Only PHP uses it: remove it"):
        App({"buses": {"main": {"middleware": ["router_context"]}}}).reloader.get_runtime()
