"""Runs the trials of the selected cases. A trial that several cases share runs once per repetition."""

import random
import re
import sys
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from inspect import isgenerator, isgeneratorfunction

from benchmarks.cases import Case
from benchmarks.harness.brokers import Brokers
from benchmarks.harness.cpu_steal import CpuStealGuard
from benchmarks.harness.measurements import Measurement, Metrics
from benchmarks.harness.trial import prepare_trial
from benchmarks.libraries.registry import BARE_CLIENTS, STAMPBUS, Library
from benchmarks.reporting.results import Result
from benchmarks.workload import SEED, Scenario


@dataclass(frozen=True)
class _TrialSpec:
    library: Library = field(hash=False)
    measurement: Measurement
    scenario: Scenario = field(hash=False)
    case: Case = field(compare=False)
    """The first case that needs this trial."""


@dataclass
class Runner:
    brokers: Brokers
    steal_guard: CpuStealGuard
    peer_pattern: re.Pattern[str] | None
    scale: float
    repeat: int

    def run(self, cases: Sequence[Case]) -> list[Result]:
        metrics_by_spec: dict[_TrialSpec, list[Metrics | None]] = {}
        for group in self._group_compared_trials(cases):
            for _ in range(self.repeat):
                for trial_set in _split_into_trial_sets(group):
                    for spec, metrics in self._run_with_steal_retries(trial_set).items():
                        metrics_by_spec.setdefault(spec, []).append(metrics)

        def get_samples(spec: _TrialSpec) -> list[float | None]:
            return [metrics[spec.case.metric] if metrics else None for metrics in metrics_by_spec[spec]]

        return [
            Result(case, {spec.library.name: get_samples(spec) for spec in self._build_specs(case)}) for case in cases
        ]

    def _group_compared_trials(self, cases: Sequence[Case]) -> list[list[_TrialSpec]]:
        """Group the trials that are compared. They alternate, so a temporary slowdown affects all libraries."""
        groups: list[list[_TrialSpec]] = []
        for specs in map(self._build_specs, cases):
            if not (group := next((other for other in groups if not set(other).isdisjoint(specs)), [])):
                groups.append(group)
            group += [spec for spec in specs if not any(spec in other for other in groups)]
        return groups

    def _build_specs(self, case: Case) -> list[_TrialSpec]:
        peer_case = case.peer_case or case
        peer_specs = [
            _TrialSpec(peer, peer_case.measurement, peer_case.scenario.without_stampbus_options(), case)
            for peer in case.peers
        ]
        uses_feature = case.scenario.key_count or case.scenario.stores_results
        if case.peers and not uses_feature and case.scenario == case.scenario.without_stampbus_options():
            peer_specs += [_TrialSpec(client, case.measurement, case.scenario, case) for client in BARE_CLIENTS]
        return [_TrialSpec(STAMPBUS, case.measurement, case.scenario, case)] + [
            spec
            for spec in peer_specs
            if spec.scenario.broker in spec.library.brokers
            and self.peer_pattern
            and self.peer_pattern.search(spec.library.name)
        ]

    def _run_with_steal_retries(self, specs: list[_TrialSpec]) -> dict[_TrialSpec, Metrics | None]:
        """Rerun `specs` while CPU steal is high. A rerun replaces the metrics, but never a failure."""
        failures: dict[_TrialSpec, Metrics | None] = {}

        def run_once() -> dict[_TrialSpec, Metrics | None]:
            outcomes = self._run_interleaved(specs)
            failures.update({spec: None for spec, metrics in outcomes.items() if metrics is None})
            return outcomes

        return self.steal_guard.run_with_retries(run_once) | failures

    def _run_interleaved(self, specs: list[_TrialSpec]) -> dict[_TrialSpec, Metrics | None]:
        """Advance one trial at a time by one iteration, in random order: an iteration can leave the broker busy."""
        outcomes, rng = {}, random.Random(SEED)
        with ExitStack() as stack:
            running = {spec: stack.enter_context(closing(self._run_trial(spec))) for spec in specs}
            while running:
                for spec in rng.sample(list(running), len(running)):
                    try:
                        next(running[spec])
                    except StopIteration as stop:
                        outcomes[spec] = stop.value
                        del running[spec]
        return outcomes

    def _run_trial(self, spec: _TrialSpec) -> Generator[None, None, Metrics | None]:
        broker, label = self.brokers[spec.scenario.broker], f"{spec.case.title}: {spec.library.name}"
        try:
            with prepare_trial(spec.library, spec.scenario.scale_counts(self.scale), broker) as trial:
                outcome = spec.measurement(trial)
                metrics = (yield from outcome) if isgenerator(outcome) else outcome
        except Exception as error:  # A failed trial must not abort the run.
            print(f"{label} FAILED: {type(error).__name__}: {error}", file=sys.stderr)
            return None
        print(f"{label} {metrics[spec.case.metric]:,.2f}", file=sys.stderr)
        return metrics


def _split_into_trial_sets(group: list[_TrialSpec]) -> list[list[_TrialSpec]]:
    """Return one set of all the trials that run in iterations, and a set of one for every other trial."""
    interleaved = [spec for spec in group if isgeneratorfunction(spec.measurement)]
    return [specs for specs in (interleaved, *([spec] for spec in group if spec not in interleaved)) if specs]
