import threading
from contextlib import ExitStack

from stampbus.sending.endpoint import Endpoint
from stampbus.transports import Depth
from stampbus_operator.monitors import queue
from tests.support.operator.builders import build_transport, merge_config
from tests.support.polling import wait_until


def test_concurrent_polls_are_limited_for_each_broker(monkeypatch):
    monkeypatch.setattr(queue, "_PERMIT_TIMEOUT_SECONDS", 3600)
    is_responsive, blocked_polls = threading.Event(), []

    class StubEndpoint(Endpoint):
        def get_depth(self):
            if self.name == "unresponsive" and not is_responsive.is_set():
                blocked_polls.append(self)
                is_responsive.wait()
            return Depth(1)

    with ExitStack() as cleanup:
        cleanup.callback(is_responsive.set)
        monitors = []
        for host in ["unresponsive"] * 10 + ["healthy"]:
            spec = merge_config(build_transport(dsn=f"redis://{host}"))[0].resolve().transports["async"].spec
            monitors.append(monitor := queue.QueueMonitor(StubEndpoint(host, spec), lambda: None))
            monitor.start()
            cleanup.callback(monitor.stop)

        wait_until(lambda: monitors[-1].depth and len(blocked_polls) >= 4)
        assert len(blocked_polls) == 4
        is_responsive.set()
        wait_until(lambda: all(monitor.depth for monitor in monitors))
