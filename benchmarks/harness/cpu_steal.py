"""Reruns trials during which the hypervisor took CPU time from this machine, as Linux's steal time reports."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import psutil

T = TypeVar("T")

MAX_STEAL_FRACTION = 0.03
"""The fraction of CPU time above which a trial is rerun, regardless of its library and its result."""


@dataclass
class CpuStealGuard:
    retry_budget: float
    """The remaining seconds for waiting and for rerunning trials."""
    retried_count: int = 0
    accepted_count: int = 0
    """Trials above MAX_STEAL_FRACTION that were accepted because `retry_budget` was exhausted."""

    def run_with_retries(self, trial: Callable[[], T]) -> T:
        while True:
            start_time = time.monotonic()
            outcome, steal_fraction = _measure_steal_fraction(trial)
            if steal_fraction <= MAX_STEAL_FRACTION:
                return outcome
            if self.retry_budget <= 0:
                self.accepted_count += 1
                return outcome
            while (
                time.monotonic() - start_time < self.retry_budget
                and _measure_steal_fraction(_generate_wakeups)[1] > MAX_STEAL_FRACTION
            ):
                pass
            self.retry_budget -= time.monotonic() - start_time
            self.retried_count += 1


def _measure_steal_fraction(function: Callable[[], T]) -> tuple[T, float]:
    start_time, initial_steal = time.monotonic(), psutil.cpu_times().steal
    outcome = function()
    steal_seconds = psutil.cpu_times().steal - initial_steal
    return outcome, steal_seconds / (time.monotonic() - start_time) / (os.cpu_count() or 1)


def _generate_wakeups() -> None:
    """Wake a CPU repeatedly, because steal time accrues only while a CPU is runnable."""
    for _ in range(10_000):
        time.sleep(0.0001)
