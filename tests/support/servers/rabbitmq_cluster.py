"""A three-node RabbitMQ cluster on 127.0.0.1."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

from tests.support.servers.base import PASSWORD, Broker
from tests.support.servers.ports import find_free_port
from tests.support.servers.rabbitmq import RabbitMQServer


class ClusterNode(RabbitMQServer):
    """A server that uses its cluster's epmd and Erlang cookie."""

    def __init__(self, cluster, **options):
        super().__init__(**options)
        self._cluster = cluster

    def _build_environment(self):
        return super()._build_environment() | {
            "HOME": str(self._cluster.directory),
            "ERL_EPMD_PORT": str(self._cluster.epmd_port),
        }

    def _start_epmd(self):
        """The cluster's epmd outlives this node."""

    def spawn_epmd(self):
        return self._spawn(["epmd"], env=self._build_environment())


class RabbitMQCluster(Broker):
    """`start`, `stop`, `kill` and `restart` act on all nodes. Each of `nodes` has the same methods for itself.

    `config` and `version` are those of RabbitMQServer.
    """

    name = "rabbitmq"
    password = PASSWORD

    def __init__(self, config=None, version=None):
        super().__init__()
        self.epmd_port = find_free_port()
        self.nodes = [ClusterNode(self, config=config, version=version) for _ in range(3)]
        self._epmd = None
        for node in self.nodes[1:]:
            _configure_discovery(node, self.nodes[0])

    @property
    def dsn(self):
        return self.get_dsn(*self.nodes)

    @property
    def log(self):
        return "\n".join(node.log for node in self.nodes)

    def get_dsn(self, *servers):
        """Return a DSN that lists the `address` of each of `servers` (nodes or proxies), in that order."""
        first_node = self.nodes[0]
        return first_node.dsn.replace(first_node.address, ",".join(server.address for server in servers))

    def get_running_node(self):
        return next(node for node in self.nodes if node.running)

    def client(self):
        return self.get_running_node().client()

    def ctl(self, *arguments, **options):
        return self.get_running_node().ctl(*arguments, **options)

    def delete_queue(self, queue_name):
        self.get_running_node().delete_queue(queue_name)

    def start(self):
        """Start every node that is not running."""
        is_first_start = self._epmd is None
        if is_first_start:
            self._epmd = self.nodes[0].spawn_epmd()
            self.nodes[0].start()
        # In parallel, because a restarting node waits for its peers.
        self._run_on_all_nodes(ClusterNode.start)
        if is_first_start:
            self._assert_all_joined()

    def stop(self):
        self._run_on_all_nodes(ClusterNode.stop)

    def kill(self):
        self._run_on_all_nodes(ClusterNode.kill)

    def wipe_node(self, node):
        """Kill `node` and delete its data directory. `replace_node` brings it back."""
        node.kill()
        shutil.rmtree(node.directory / "data")

    def replace_node(self, node):
        """Rejoin a wiped `node` as an administrator would, and give it a replica of every quorum queue."""
        peer = self.get_running_node()
        peer.ctl("forget_cluster_node", node.node_name)
        _configure_discovery(node, peer)
        node.start()
        self._assert_all_joined()
        peer.ctl("grow", node.node_name, "all", program="rabbitmq-queues")

    def destroy(self):
        for node in self.nodes:
            node.destroy()
        if self._epmd:
            self._epmd.kill()
            self._epmd.wait()
        super().destroy()

    def _run_on_all_nodes(self, method):
        with ThreadPoolExecutor(len(self.nodes)) as pool:
            list(pool.map(method, self.nodes))

    def _assert_all_joined(self):
        running_nodes = json.loads(self.ctl("cluster_status", "--formatter", "json"))["running_nodes"]
        assert sorted(running_nodes) == sorted(node.node_name for node in self.nodes)


def _configure_discovery(node, seed_node):
    node.config |= {
        "cluster_formation.peer_discovery_backend": "classic_config",
        "cluster_formation.classic_config.nodes.1": seed_node.node_name,
        "cluster_formation.classic_config.nodes.2": node.node_name,
    }
