"""Several Redis processes that act as one broker."""

from contextlib import ExitStack
from urllib.parse import quote

from tests.support.polling import wait_until
from tests.support.servers.base import PASSWORD
from tests.support.servers.ports import find_free_port
from tests.support.servers.redis import RedisServer

SLOT_COUNT = 16384
REPLICATION_CONFIG = {"masterauth": PASSWORD, "repl-diskless-sync-delay": 0}


def run_command(server, *command):
    """Return the unparsed reply. Retry once, since Sentinel disconnects a node's clients when it changes its role."""
    with server.client(protocol=2, retry_count=1) as client:
        client.response_callbacks.clear()
        return client.execute_command(*command)


def start_replication(replica, primary):
    run_command(replica, "REPLICAOF", primary.host, primary.port)
    wait_until(lambda: is_synchronized(replica))


def is_primary(server):
    return run_command(server, "ROLE")[0] == b"master"


def is_synchronized(replica):
    return b"master_link_status:up" in run_command(replica, "INFO", "replication")


class Topology:
    """`config` holds directives of redis.conf."""

    name = "redis"

    def __init__(self, config=None):
        self._config = REPLICATION_CONFIG | (config or {})

    def __enter__(self):
        with ExitStack() as self._servers:
            self._start()
            self._servers = self._servers.pop_all()
        return self

    def __exit__(self, *_):
        self._servers.close()

    def find_primary(self):
        """Return the first of the running `data_nodes` that has the primary role."""
        return next(node for node in self.data_nodes if node.running and is_primary(node))

    def _start_server(self, server):
        return self._servers.enter_context(server)


class RedisCluster(Topology):
    """Two primaries. The DSN names the first, which has one slot only, so clients are redirected."""

    def _start(self):
        self._start_primaries(2)
        self.dsn = self.nodes[0].dsn

    def _start_primaries(self, count):
        self.nodes = [self._add_node() for _ in range(count)]
        *others, last = self.nodes
        run_command(last, "CLUSTER", "ADDSLOTSRANGE", len(others), SLOT_COUNT - 1)
        for slot, node in enumerate(others):
            run_command(node, "CLUSTER", "ADDSLOTS", slot)
            run_command(node, "CLUSTER", "MEET", last.host, last.port, last.config["cluster-port"])
        wait_until(lambda: all(b"cluster_state:ok" in run_command(node, "CLUSTER", "INFO") for node in self.nodes))

    def _add_node(self):
        cluster = {"cluster-enabled": "yes", "cluster-port": find_free_port()}
        return self._start_server(RedisServer(config=cluster | self._config))

    def add_replica(self, primary):
        replica, primary_id = self._add_node(), run_command(primary, "CLUSTER", "MYID")
        for node in self.nodes:
            run_command(node, "CLUSTER", "MEET", replica.host, replica.port, replica.config["cluster-port"])
        wait_until(lambda: b"cluster_state:ok" in run_command(replica, "CLUSTER", "INFO"))
        run_command(replica, "CLUSTER", "REPLICATE", primary_id)
        wait_until(lambda: is_synchronized(replica))
        return replica

    def delete_queue(self, queue_name):
        for node in self.nodes:
            node.delete_queue(queue_name)

    def move_slot_of(self, key, source, target):
        slot = run_command(source, "CLUSTER", "KEYSLOT", key)
        source_id, target_id = (run_command(node, "CLUSTER", "MYID") for node in (source, target))
        run_command(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
        run_command(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        while keys := run_command(source, "CLUSTER", "GETKEYSINSLOT", slot, 1):
            run_command(source, "MIGRATE", target.host, target.port, keys[0], 0, 30_000, "AUTH", PASSWORD)
        for node in (target, source):
            run_command(node, "CLUSTER", "SETSLOT", slot, "NODE", target_id)


class ReplicatedRedisCluster(RedisCluster):
    """Three primaries, so that two can elect a successor to the third, which has nearly every slot and the replicas."""

    def __init__(self, replica_count=1, config=None):
        # Without the barrier, Redis moves a second replica to a primary that has none.
        defaults = {"cluster-node-timeout": 1500, "cluster-replica-validity-factor": 0, "cluster-migration-barrier": 9}
        super().__init__(defaults | (config or {}))
        self._replica_count = replica_count

    def _start(self):
        self._start_primaries(3)
        primary = self.nodes[-1]
        self.data_nodes = [primary, *(self.add_replica(primary) for _ in range(self._replica_count))]
        addresses = ",".join(node.address for node in [*self.data_nodes, *self.nodes[:-1]])
        self.dsn = f"redis://:{quote(PASSWORD)}@{addresses}"
        wait_until(self.are_replicas_known)

    def are_replicas_known(self):
        views = [run_command(node, "CLUSTER", "NODES") for node in self.nodes]
        return all(view.count(b"slave") == self._replica_count and b"fail" not in view for view in views)


class SentinelServer(RedisServer):
    def __init__(self, primary):
        super().__init__(password="sentinel-staple")
        self._primary = primary

    def _launch(self):
        config_path = self.directory / "sentinel.conf"
        config_path.write_text(
            f"bind {self.host}\nport {self.port}\nrequirepass {self.password}\n"
            f"sentinel monitor main {self._primary.host} {self._primary.port} 1\n"
            f"sentinel auth-pass main {self._primary.password}\n"
            "sentinel down-after-milliseconds main 1500\nsentinel failover-timeout main 5000\n"
        )
        return self._spawn([self.program, config_path, "--sentinel"])


class RedisSentinel(Topology):
    """A primary, its replicas and a sentinel. The DSN first names a sentinel that is down."""

    def __init__(self, replica_count=1, config=None):
        super().__init__(config)
        self._replica_count = replica_count

    def _start(self):
        self.data_nodes = [self._start_server(RedisServer(config=self._config)) for _ in range(1 + self._replica_count)]
        self.primary, self.replica = self.data_nodes[:2]
        for replica in self.data_nodes[1:]:
            start_replication(replica, self.primary)
        self.sentinel = self._start_server(SentinelServer(self.primary))
        wait_until(self.are_replicas_known)
        self.dsn = (
            f"redis://:{quote(PASSWORD)}@127.0.0.1:{find_free_port()},{self.sentinel.address}"
            f"?sentinel_master=main&sentinel_password={self.sentinel.password}"
        )

    def are_replicas_known(self):
        replicas = run_command(self.sentinel, "SENTINEL", "REPLICAS", "main")
        return sum(b"ok" in fields and b"slave" in fields for fields in replicas) == self._replica_count
