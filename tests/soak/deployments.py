"""The broker deployments of the soak, each with the faults that apply to it.

A fault returns once the deployment has recovered. The first in `faults` is a crash, and starts every run.
"""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from tests.support.polling import wait_until
from tests.support.servers.brokers import BROKERS, NETWORKED, create_durable_server
from tests.support.servers.pgbouncer import PgBouncerServer
from tests.support.servers.proxy import Proxy
from tests.support.servers.rabbitmq_cluster import RabbitMQCluster
from tests.support.servers.redis_topologies import (
    RedisSentinel,
    ReplicatedRedisCluster,
    is_primary,
    is_synchronized,
    run_command,
    start_replication,
)

MAX_OUTAGE_SECONDS = 4
RECOVERY_TIMEOUT_SECONDS = 120


class Deployment:
    """`sleep` waits for a number of seconds while it restarts killed workers."""

    def __init__(self, stack, random_generator, sleep):
        self._stack = stack
        self._random = random_generator
        self._sleep = sleep

    def _simulate_outage(self, begin, end):
        begin()
        self._sleep(self._random.uniform(1, MAX_OUTAGE_SECONDS))
        # A RabbitMQ node takes many seconds to start, and killed workers must be restarted meanwhile.
        with ThreadPoolExecutor(1) as executor:
            recovery = executor.submit(end)
            while not recovery.done():
                self._sleep(0.1)
            recovery.result()


class SingleServer(Deployment):
    def __init__(self, create_server, is_networked, *arguments):
        super().__init__(*arguments)
        self._server = self._stack.enter_context(create_server())
        self._proxy = self._stack.enter_context(Proxy(self._server)) if is_networked else None
        self.dsn = (self._proxy or self._server).dsn
        self.faults = [self.crash_broker, self.restart_broker]
        self.faults += [self.drop_connections, self.pause_network] if is_networked else []

    def crash_broker(self):
        self._simulate_outage(self._server.kill, self._server.start)

    def restart_broker(self):
        self._simulate_outage(self._server.stop, self._server.start)

    def drop_connections(self):
        self._proxy.drop_connections()

    def pause_network(self):
        pause_forwarding = partial(self._proxy.pause_forwarding, replies_only=self._random.random() < 0.5)
        self._simulate_outage(pause_forwarding, self._proxy.recover)


class PooledPostgres(SingleServer):
    def __init__(self, *arguments):
        super().__init__(PgBouncerServer, True, *arguments)
        self.faults = [self.crash_database, self.crash_pooler, self.drop_connections, self.pause_network]

    def crash_database(self):
        self._simulate_outage(self._server.upstream.kill, self._server.upstream.start)

    def crash_pooler(self):
        self.crash_broker()


class ThreeNodeRabbitMQ(Deployment):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._cluster = self._stack.enter_context(RabbitMQCluster())
        self.dsn = self._cluster.dsn
        self.faults = [self.kill_first_node, self.kill_node, self.restart_node]

    def kill_first_node(self):
        """Clients connect to this node first, so it starts as the leader of their queues."""
        node = self._cluster.nodes[0]
        self._simulate_outage(node.kill, node.start)

    def kill_node(self):
        node = self._random.choice(self._cluster.nodes[1:])
        self._simulate_outage(node.kill, node.start)

    def restart_node(self):
        node = self._random.choice(self._cluster.nodes)
        self._simulate_outage(node.stop, node.start)


class ReplicatedRedis(Deployment):
    """A primary and two replicas. Subclasses define how a node rejoins, and how a failover is requested."""

    topology_class: type

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._topology = self._stack.enter_context(self.topology_class(replica_count=2))
        self.dsn = self._topology.dsn
        self.faults = [self.kill_primary, self.freeze_primary, self.kill_replica, self.fail_over_manually]

    def kill_primary(self):
        with self._expect_failover() as primary:
            primary.kill()

    def freeze_primary(self):
        with self._expect_failover() as primary:
            primary.process.send_signal(signal.SIGSTOP)

    def kill_replica(self):
        primary, replica = self._topology.find_primary(), self._choose_replica()
        self._simulate_outage(replica.kill, replica.start)
        self._rejoin(replica, primary)
        self._wait_for(self._is_healthy)

    def fail_over_manually(self):
        with self._expect_failover():
            self._request_failover()

    @contextmanager
    def _expect_failover(self):
        old_primary = self._topology.find_primary()
        yield old_primary
        replicas = [node for node in self._topology.data_nodes if node is not old_primary]
        new_primary = self._wait_for(lambda: next(filter(is_primary, replicas), None))
        self._sleep(self._random.uniform(0, 2))
        old_primary.process.send_signal(signal.SIGCONT)
        old_primary.start()
        self._rejoin(old_primary, new_primary)
        self._wait_for(self._is_healthy)

    def _choose_replica(self):
        return self._random.choice([node for node in self._topology.data_nodes if not is_primary(node)])

    def _is_healthy(self):
        return sum(map(is_synchronized, self._topology.data_nodes)) == 2 and self._topology.are_replicas_known()

    def _wait_for(self, condition):
        return wait_until(lambda: self._sleep(0.1) or condition(), RECOVERY_TIMEOUT_SECONDS, description=condition)


class SentinelDeployment(ReplicatedRedis):
    topology_class = RedisSentinel

    def _rejoin(self, node, primary):
        # A restarted test server has no configuration file, and Sentinel takes over 10 s to demote it.
        self._wait_for(lambda: self._get_announced_port() == primary.port)
        start_replication(node, primary)

    def _request_failover(self):
        self._wait_for(lambda: b"master" in run_command(self._topology.sentinel, "SENTINEL", "MASTER", "main"))
        run_command(self._topology.sentinel, "SENTINEL", "FAILOVER", "main")

    def _get_announced_port(self):
        return int(run_command(self._topology.sentinel, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")[1])


class ClusterDeployment(ReplicatedRedis):
    topology_class = ReplicatedRedisCluster

    def _rejoin(self, node, primary):
        """A cluster node rejoins by itself."""

    def _request_failover(self):
        run_command(self._choose_replica(), "CLUSTER", "FAILOVER")


DEPLOYMENTS = {
    **{name: partial(SingleServer, partial(create_durable_server, name), name in NETWORKED) for name in BROKERS},
    "redis-sentinel": SentinelDeployment,
    "redis-cluster": ClusterDeployment,
    "pgbouncer": PooledPostgres,
    "rabbitmq-cluster": ThreeNodeRabbitMQ,
}
