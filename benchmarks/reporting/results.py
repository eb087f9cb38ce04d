"""The samples of a case, and the evaluation of its target."""

from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from benchmarks.cases import Case
from benchmarks.libraries.registry import STAMPBUS


class Unit(NamedTuple):
    template: str
    higher_is_better: bool


UNITS = {
    "rate": Unit("{:,.0f}/s", True),
    "efficiency": Unit("{:.0f}% of ideal", True),
    "speedup": Unit("{:.2f} times one process", True),
    "exported": Unit("{:.1f}%", True),
    "p50": Unit("{:,.2f} ms", False),
    "p99": Unit("{:,.2f} ms", False),
    "time": Unit("{:,.0f} ms", False),
    "cpu": Unit("{:.2f}%", False),
    "memory": Unit("{:.0f} MB", False),
}


@dataclass(frozen=True)
class Result:
    case: Case
    samples: dict[str, list[float | None]]
    """Each library's value per repetition, or None for a failed trial."""

    @property
    def metrics(self) -> dict[str, float | None]:
        """The median per library, or None if one of its trials failed."""
        return {name: None if None in values else median(values) for name, values in self.samples.items()}

    @property
    def unit(self) -> Unit:
        return UNITS[self.case.metric]

    @property
    def stampbus_value(self) -> float | None:
        return self.metrics[STAMPBUS.name]

    @property
    def best_peer(self) -> str | None:
        """The peer against which stampbus has the lowest median ratio."""
        finished = [peer.name for peer in self.case.peers if self.stampbus_value and self.metrics.get(peer.name)]
        return min(finished, key=lambda name: median(self._compute_ratios(name)), default=None)

    @property
    def ratios(self) -> list[float]:
        """The ratio to the best peer per repetition. Above 1, stampbus is better."""
        return self._compute_ratios(self.best_peer) if self.best_peer else []

    @property
    def ratio(self) -> float | None:
        return median(self.ratios) if self.ratios else None

    @property
    def is_target_met(self) -> bool | None:
        """None if the case has no target, or if a value that the target depends on is missing."""
        case, value = self.case, self.stampbus_value
        if case.target_value and value is not None:
            return value >= case.target_value if self.unit.higher_is_better else value < case.target_value
        all_peers_finished = all(
            self.metrics.get(peer.name) for peer in case.peers if case.scenario.broker in peer.brokers
        )
        return self.ratio >= case.target_ratio if case.target_ratio and self.ratio and all_peers_finished else None

    def _compute_ratios(self, peer: str) -> list[float]:
        sample_pairs = zip(self.samples[STAMPBUS.name], self.samples[peer], strict=True)
        return [
            stampbus_value / peer_value if self.unit.higher_is_better else peer_value / stampbus_value
            for stampbus_value, peer_value in sample_pairs
        ]
