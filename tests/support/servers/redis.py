from urllib.parse import quote

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.servers.base import Server


class RedisServer(Server):
    """Redis with `appendonly yes`. `config` holds directives of redis.conf."""

    name = "redis"
    package = "redis-server"

    @property
    def dsn(self):
        return f"redis://:{quote(self.password, safe='')}@{self.address}"

    @property
    def program(self):
        return next(self.binaries.glob("redis-server"), self.binaries / "valkey-server")

    def client(self, retry_count=0, **options):
        retry = Retry(NoBackoff(), retry_count)
        return redis.Redis(self.host, self.port, password=self.password, retry=retry, **options)

    def delete_queue(self, queue_name):
        with self.client() as client:
            if keys := [key for key in client.scan_iter(count=1000) if queue_name.encode() in key]:
                client.delete(*keys)

    def _launch(self):
        settings = {"bind": self.host, "port": self.port, "requirepass": self.password, "appendonly": "yes", "save": ""}
        arguments = [part for key, value in (settings | self.config).items() for part in (f"--{key}", str(value))]
        return self._spawn([self.program, *arguments])

    def _is_ready(self):
        try:
            with self.client() as client:
                return client.ping()
        except redis.ConnectionError:
            return False
