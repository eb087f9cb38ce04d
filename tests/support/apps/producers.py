"""Sends the numbers 0 to 399 from threads of a parent and of three forked children, which inherit its connections."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from stampbus import App
from tests.support.apps.workload import Quick

app = App()


def send_from_threads(numbers):
    """Dispatch `numbers` from 20 threads, which may still be exiting when this returns."""
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(app.dispatch, map(Quick, numbers)))


send_from_threads(range(50))
child_pids = []
for first_number in (100, 200, 300):
    if not (pid := os.fork()):
        send_from_threads(range(first_number, first_number + 100))
        sys.exit()
    child_pids.append(pid)
send_from_threads(range(50, 75))
assert [os.waitpid(pid, 0)[1] for pid in child_pids] == [0, 0, 0]
send_from_threads(range(75, 100))
