"""The chart is installed and the brokers are started once, by pytest's main process, for all of its workers."""

import fcntl
from contextlib import ExitStack, closing

import pytest

from tests.e2e.kubernetes.cluster import OPERATOR_NAMESPACE, TEST_LABEL, Cluster, CommandError
from tests.e2e.kubernetes.namespace import NamespaceFixture
from tests.support.servers.brokers import BROKERS, NETWORKED

SHARED_STATE = pytest.StashKey[dict]()


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "exclusive: stops or changes the operator, so no other test may run concurrently"
    )
    config.addinivalue_line("markers", "slow: starts first, so that it does not delay the exclusive tests")
    if hasattr(config, "workerinput"):
        config.stash[SHARED_STATE] = config.workerinput["shared"]
        return
    try:
        cluster = Cluster()
    except CommandError as error:
        raise pytest.UsageError(error) from None
    cleanup = ExitStack()
    config.add_cleanup(cleanup.close)
    servers = {name: cleanup.enter_context(BROKERS[name](host=cluster.host_address)) for name in NETWORKED}
    cleanup.callback(cluster.kubectl, "delete", "namespaces", "-l", TEST_LABEL, "--wait=false")
    cleanup.callback(cluster.uninstall)
    # An earlier run's namespace may still be terminating.
    cluster.kubectl("delete", "namespace", OPERATOR_NAMESPACE, "--ignore-not-found")
    cluster.install()
    dsns = {name: server.dsn for name, server in servers.items()}
    config.stash[SHARED_STATE] = {"dsns": dsns, "lock": str(servers["redis"].directory / "operator.lock")}


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["shared"] = node.config.stash[SHARED_STATE]


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (bool(item.get_closest_marker("exclusive")), not item.get_closest_marker("slow")))
    for item in items:
        item.add_marker(pytest.mark.timeout(420, func_only=True))


@pytest.fixture(scope="session")
def dsns(pytestconfig):
    return pytestconfig.stash[SHARED_STATE]["dsns"]


@pytest.fixture(params=NETWORKED)
def dsn(request, dsns):
    return dsns[request.param]


@pytest.fixture
def cluster(request):
    with open(request.config.stash[SHARED_STATE]["lock"], "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if request.node.get_closest_marker("exclusive") else fcntl.LOCK_SH)
        yield Cluster()


@pytest.fixture
def sandbox(cluster, dsns):
    with closing(NamespaceFixture(cluster, dsns["redis"])) as sandbox:
        yield sandbox


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and (sandbox := getattr(item, "funcargs", {}).get("sandbox")):
        try:
            state = sandbox.kubectl("get", "messageapps,messagetransports,messagetopics,messageroutes,fmr,pods,events")
            log = "\n".join(
                line for line in sandbox.cluster.read_operator_log().splitlines() if sandbox.namespace in line
            )
        except CommandError as error:
            state, log = str(error), ""
        report.sections.append(("the namespace", f"{state[-8000:]}\n{log[-6000:]}"))
    return report
