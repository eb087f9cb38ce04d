"""Benchmark stampbus against its peers and the bare clients, on real brokers, and print the results as Markdown.

A ratio above 1 means that stampbus is better. The exit status is 1 if a trial failed.
"""

import argparse
import json
import re
import shlex
import signal
import sys
from pathlib import Path

from benchmarks.cases import CASES
from benchmarks.harness.brokers import Brokers
from benchmarks.harness.cpu_steal import CpuStealGuard
from benchmarks.harness.runner import Runner
from benchmarks.reporting.report import build_json, describe_setup, format_markdown


def _compile_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", type=_compile_pattern, default="", metavar="REGEX", help="cases whose title matches")
    parser.add_argument("--targets", action="store_true", help="only the cases that have a target")
    parser.add_argument("--slow", action="store_true", help="also the slow cases")
    parser.add_argument(
        "--peers", type=_compile_pattern, default="", metavar="REGEX", help="peers and bare clients that match"
    )
    parser.add_argument("--ours", action="store_true", help="only stampbus")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of messages")
    parser.add_argument("--repeat", type=int, default=1, metavar="N", help="report the median of N repetitions")
    parser.add_argument(
        "--retry-budget", type=float, default=300, metavar="SECONDS", help="for rerunning trials with high CPU steal"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--list", action="store_true", help="print the case titles, and run nothing")
    options = parser.parse_args()

    cases = [case for case in CASES if options.only.search(case.title) and (options.slow or not case.is_slow)]
    cases = [case for case in cases if case.target_ratio or case.target_value or not options.targets]
    if not cases:
        parser.error("no case matches. See --list, and --list --slow")
    if options.repeat < 1 or not options.scale > 0:
        parser.error(f"--repeat must be >= 1 and --scale > 0, got {options.repeat} and {options.scale}")
    if options.list:
        print("\n".join(case.title for case in cases))
        return 0

    # Servers and workers run in their own sessions, so SIGTERM must unwind the stack to terminate them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Brokers() as brokers:
        steal_guard = CpuStealGuard(options.retry_budget)
        runner = Runner(brokers, steal_guard, None if options.ours else options.peers, options.scale, options.repeat)
        results = runner.run(cases)
        setup = describe_setup(results, brokers, steal_guard)
    setup["Command"] = f"`{parser.prog} {shlex.join(sys.argv[1:])}`"
    print(format_markdown(results, setup))
    if options.json:
        options.json.write_text(json.dumps(build_json(results, setup), indent=2) + "\n")
    return int(any(None in result.metrics.values() for result in results))


if __name__ == "__main__":
    sys.exit(main())
