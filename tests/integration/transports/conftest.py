from tests.contract.conftest import open_transport, pgbouncer_server, redis_cluster  # noqa: F401 (fixtures)
