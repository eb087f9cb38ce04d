"""Injects random faults under load, and fails if a message is lost, misordered, or failed by another's crash.

It also fails if an effect under the inbox is repeated, or a follow-up message or a subscriber's copy is lost.

With --scale, measures memory and speed under large backlogs instead.
"""

import argparse
import math
import random
import signal
import sys

from tests.soak.chaos import Soak, is_successful, sum_counts
from tests.soak.deployments import DEPLOYMENTS
from tests.soak.large_backlog import CASES, MEMORY_LIMIT_MB, measure_backlog
from tests.soak.ledger import LedgerResult
from tests.soak.publications import PublicationResult
from tests.support.servers.brokers import BROKERS
from tests.support.worker_harness import DeliveryCounts


def print_row(label, *cells):
    cells = (f"{cell:,}" if isinstance(cell, int) else cell for cell in cells)
    print(f"{label:<44}", *(f"{cell:>16}" for cell in cells), flush=True)


def run_faults(broker_names, seed, fault_interval, seconds, message_count):
    print_row(f"seed {seed}", "faults", *DeliveryCounts._fields)
    fault_count, results, ledger_results, publication_results = 0, [], {}, {}
    for broker_name in broker_names:
        soak = Soak(broker_name, seed, fault_interval, seconds, message_count / len(broker_names))
        results.append(soak.run())
        ledger_results[broker_name] = sum_counts(soak.ledger_results)
        publication_results[broker_name] = sum_counts(soak.publication_results)
        fault_count += soak.fault_count
        print_row(broker_name, soak.fault_count, *results[-1])
    print_row("all", fault_count, *sum_counts(results))
    print_row("ledger", *LedgerResult._fields)
    for broker_name, ledger_result in ledger_results.items():
        print_row(broker_name, *ledger_result)
    print_row("topic", *PublicationResult._fields)
    for broker_name, publication_result in publication_results.items():
        print_row(broker_name, *publication_result)
    feature_results = [*ledger_results.values(), *publication_results.values()]
    return all(map(is_successful, results)) and all(result.is_successful for result in feature_results)


def run_large_backlogs(broker_names, cases):
    print_row("", "peak MB", "seconds", "µs/message")
    peak_megabytes = []
    for broker_name in broker_names:
        for case in cases:
            for measurement in measure_backlog(broker_name, case):
                peak_megabytes.append(measurement.megabytes)
                print_row(
                    f"{broker_name}: {measurement.label}",
                    measurement.megabytes,
                    f"{measurement.seconds:.1f}",
                    measurement.microseconds_per_message or "",
                )
    return max(peak_megabytes) < MEMORY_LIMIT_MB


parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
parser.add_argument(
    "--brokers", nargs="+", choices=DEPLOYMENTS, help="default: all, or with --scale the single servers"
)
duration = parser.add_mutually_exclusive_group()
duration.add_argument("--seconds", type=float, default=60, help="duration per broker (default: 60)")
duration.add_argument("--messages", type=int, help="run until this many are confirmed, in equal shares per broker")
parser.add_argument("--fault-interval", type=float, default=4, help="mean seconds between faults (default: 4)")
parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="determines the faults and their order")
parser.add_argument("--scale", nargs="*", choices=CASES, help="these backlogs, or all")
arguments = parser.parse_args()
# Unwind as on Ctrl-C, so that no server outlives the run.
signal.signal(signal.SIGTERM, signal.default_int_handler)
if arguments.scale is None:
    limits = (math.inf, arguments.messages) if arguments.messages else (arguments.seconds, math.inf)
    has_passed = run_faults(arguments.brokers or list(DEPLOYMENTS), arguments.seed, arguments.fault_interval, *limits)
elif set(arguments.brokers or ()) <= BROKERS.keys():
    has_passed = run_large_backlogs(arguments.brokers or list(BROKERS), arguments.scale or CASES)
else:
    parser.error(f"with --scale, --brokers must be among {', '.join(BROKERS)}")
sys.exit(0 if has_passed else 1)
