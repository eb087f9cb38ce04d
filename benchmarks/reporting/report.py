"""The results as Markdown and as JSON."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import node_peers, peer_venv
from benchmarks.harness.brokers import Brokers
from benchmarks.harness.cpu_steal import MAX_STEAL_FRACTION, CpuStealGuard
from benchmarks.libraries.registry import BARE_CLIENTS, NODE_PEERS, PEERS, STAMPBUS
from benchmarks.reporting.results import Result

_MULTIPLICATION_SIGN = "\N{MULTIPLICATION SIGN}"


def describe_setup(results: list[Result], brokers: Brokers, steal_guard: CpuStealGuard) -> dict[str, str]:
    compared = {name for result in results for name in result.metrics}
    libraries = [f"{library.distribution} {version(library.distribution)}" for library in (STAMPBUS, *BARE_CLIENTS)]
    libraries += [
        f"{peer.name} {peer_venv.get_pinned_version(peer.distribution)}" for peer in PEERS if peer.name in compared
    ]
    libraries += [
        f"{peer.name} {node_peers.get_pinned_version(peer.distribution)}"
        for peer in NODE_PEERS
        if peer.name in compared
    ]
    core_count = len(os.sched_getaffinity(0))
    memory_gib = psutil.virtual_memory().total / 2**30
    return {
        "Hardware": f"{_get_cpu_model()}, {core_count} cores, {memory_gib:.0f} GiB, brokers on loopback",
        "System": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "Brokers": ", ".join(broker.get_version() for broker in brokers.running.values()),
        "Libraries": ", ".join(libraries),
        "Host": f"CPU steal exceeded {MAX_STEAL_FRACTION:.0%} in {steal_guard.retried_count} trials that were "
        f"rerun, and in {steal_guard.accepted_count} that were accepted. Interleaved trials count as one",
    }


def format_markdown(results: list[Result], setup: dict[str, str]) -> str:
    header = ["Measure", "stampbus", "Best peer", "Ratio", "Target", "Met", "Range"]
    parts = [_format_table(header, list(map(_format_summary_row, results)))]
    if compared := [result for result in results if len(result.metrics) > 1]:
        names = [
            library.name
            for library in (STAMPBUS, *PEERS, *NODE_PEERS, *BARE_CLIENTS)
            if any(library.name in result.metrics for result in compared)
        ]
        rows = [[result.case.title, *(_format_value(result, name) for name in names)] for result in compared]
        parts.append(_format_table(["Measure", *names], rows))
    parts.append("\n".join(f"- {label}: {text}" for label, text in setup.items()))
    return "\n\n".join(parts)


def build_json(results: list[Result], setup: dict[str, str]) -> dict[str, Any]:
    cases = [
        {"title": result.case.title, "metric": result.case.metric, "target": _format_target(result)}
        | {
            name: getattr(result, name)
            for name in ("stampbus_value", "best_peer", "ratio", "is_target_met", "metrics", "samples")
        }
        for result in results
    ]
    return {"setup": setup, "cases": cases}


def _format_summary_row(result: Result) -> list[str]:
    return [
        result.case.title,
        _format_value(result, STAMPBUS.name),
        f"{_format_value(result, result.best_peer)} ({result.best_peer})" if result.best_peer else "",
        f"{result.ratio:.2f}{_MULTIPLICATION_SIGN}" if result.ratio else "",
        _format_target(result),
        {True: "yes", False: "**no**", None: ""}[result.is_target_met],
        _format_range(result),
    ]


def _format_range(result: Result) -> str:
    """Format the minimum and maximum of the ratios, or of stampbus's samples if the target is absolute."""
    by_ratio = result.ratios and not result.case.target_value
    values = result.ratios if by_ratio else result.samples[STAMPBUS.name]
    if len(values) < 2 or None in values:
        return ""
    template = f"{{:.2f}}{_MULTIPLICATION_SIGN}" if by_ratio else result.unit.template
    return f"{template.partition('}')[0]}}} to ".format(min(values)) + template.format(max(values))


def _format_target(result: Result) -> str:
    if result.case.target_value:
        comparison = "at least" if result.unit.higher_is_better else "under"
        return f"{comparison} {result.unit.template.format(result.case.target_value)}"
    return f"{result.case.target_ratio}{_MULTIPLICATION_SIGN}" if result.case.target_ratio else ""


def _format_value(result: Result, name: str) -> str:
    if name not in result.metrics:
        return ""
    return "**failed**" if result.metrics[name] is None else result.unit.template.format(result.metrics[name])


def _format_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] + ["--:"] * (len(header) - 1), *rows])


def _get_cpu_model() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return model[1] if model else platform.machine()
