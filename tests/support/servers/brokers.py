from tests.support.servers.postgres import PostgresServer
from tests.support.servers.rabbitmq import RabbitMQServer
from tests.support.servers.redis import RedisServer
from tests.support.servers.sqlite import SqliteServer

BROKERS = {
    server_class.name: server_class for server_class in (SqliteServer, PostgresServer, RedisServer, RabbitMQServer)
}
NETWORKED = ["postgres", "redis", "rabbitmq"]


def create_durable_server(name):
    """Create a server that confirms only crash-safe writes. Redis needs `appendfsync always` for that."""
    return RedisServer(config={"appendfsync": "always"}) if name == "redis" else BROKERS[name]()
