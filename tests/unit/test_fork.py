import os
import weakref

import pytest

from stampbus._internal.fork import register_fork_reset


class Counter:
    value = 1

    def reset(self):
        self.value = 0


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_reset_runs_only_in_child():
    register_fork_reset(counter := Counter(), Counter.reset)
    if not (pid := os.fork()):
        os._exit(counter.value)
    assert (os.waitpid(pid, 0)[1], counter.value) == (0, 1)


def test_registration_does_not_keep_owner_alive():
    register_fork_reset(counter := Counter(), Counter.reset)
    reference = weakref.ref(counter)
    del counter
    assert reference() is None
