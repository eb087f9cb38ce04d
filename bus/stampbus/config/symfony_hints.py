"""Error hints: the replacement for each key, option, middleware and scheme that only Symfony has."""

_PHP_ONLY = "Only PHP uses it: remove it"
_TOPOLOGY = (
    "Remove it, and write the queue's name in `queue_name`. If PHP declares another topology than its default, "
    "let PHP set it up and add `auto_setup: false`"
)
_CONNECTION_POOL = "Remove it. SQLAlchemy's pool manages connections: see `pool_pre_ping` of `create_engine`"
_DATABASES = "The SQL transport supports postgresql:// and sqlite:///"
_BROKERS = "The supported brokers are redis://, amqp://, postgresql:// and sqlite:///"

_HINTS = {
    "key": {
        "imports": "Other files are not read: copy their `parameters` and `messenger` sections into this one",
        "rate_limiter": "Write `rate_limit: {limit: COUNT, interval: SECONDS}` on the transport",
        "stop_worker_on_signals": "Remove it. A worker stops on SIGTERM and SIGINT",
    },
    "option": {
        **dict.fromkeys(("exchange", "queues"), _TOPOLOGY),
        **dict.fromkeys(("login", "user", "password"), "Write it in the DSN, as in amqp://USER:PASSWORD@HOST"),
        **dict.fromkeys(("host", "port", "vhost"), "Write it in the DSN, as in amqp://HOST:PORT/VHOST"),
        "ssl": "Write rediss:// in the DSN, and use the options ssl_ca_file, ssl_cert_file and ssl_key_file",
        "sasl_method": _PHP_ONLY,
    },
    "middleware": {
        **dict.fromkeys(("doctrine_ping_connection", "doctrine_close_connection"), _CONNECTION_POOL),
        **dict.fromkeys(
            (
                "doctrine_clear_entity_manager",
                "doctrine_open_transaction_logger",
                "failed_message_processing_middleware",
                "reject_redelivered_message_middleware",
                "router_context",
                "traceable",
            ),
            _PHP_ONLY,
        ),
        "add_bus_name_stamp_middleware": "Write `bus_name`",
    },
    "scheme": {
        **dict.fromkeys(("mysql", "mysql2", "mariadb", "mssql", "oci8", "pdo-mysql"), _DATABASES),
        **dict.fromkeys(("beanstalkd", "enqueue", "https", "kafka", "mongodb", "sqs"), _BROKERS),
        **dict.fromkeys(("pgsql", "pdo-pgsql"), "Write postgresql://"),
        "phpamqplib": "Write amqp://",
        "schedule": "Remove the transport, and list its messages under `schedules`",
        "test": "Write in-memory://",
        "valkey": "Write redis://",
        "valkeys": "Write rediss://",
    },
}


def format_symfony_hint(noun: str, name: str) -> str:
    """Return a sentence to end an error with, or "". In a DSN's query, `name` may be `exchange[type]`."""
    hint = _HINTS.get(noun, {}).get(name.partition("[")[0])
    return f" {hint}." if hint else ""
