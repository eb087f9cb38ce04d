"""Sends a continuous stream of messages to one deployment, and injects a fault every few seconds."""

import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from stampbus import DelayStamp, TransportError
from tests.soak.deployments import DEPLOYMENTS
from tests.soak.ledger import Ledger
from tests.soak.publications import Publications
from tests.support.apps.workload import AsyncSlow, Flaky, Keyed, Poison, Rejected, Slow
from tests.support.worker_harness import LEASE_SECONDS, WorkerHarness

MAX_BACKLOG = 10_000
PLAIN_BATCH_SIZE = 5000
KEY_COUNT = 100
# The harness keeps a record of each message in memory, so a long run is counted in rounds of this size.
ROUND_MESSAGE_COUNT = 1_000_000


def sum_counts(results):
    return type(results[0])(*map(sum, zip(*results, strict=True)))


def is_successful(counts):
    return counts.sent > 0 and counts.lost == counts.misattributed == counts.misordered == 0


class Soak:
    """Runs until `seconds` have passed or `message_count` messages are confirmed, whichever comes first."""

    def __init__(self, name, seed, fault_interval, seconds, message_count):
        self._fault_interval = fault_interval
        self._name = name
        self._random = random.Random(f"{seed} {name}")
        self._remaining_seconds = seconds
        self._remaining_count = message_count
        self._harness = None
        self._ledger = None
        self._publications = None
        self.publication_results = []
        self.fault_count = 0
        self.ledger_results = []

    def run(self):
        results = []
        with ExitStack() as stack:
            deployment = DEPLOYMENTS[self._name](stack, self._random, self._sleep)
            faults = self._generate_faults(deployment)
            while self._remaining_seconds > 0 and self._remaining_count > 0:
                results.append(self._run_round(deployment.dsn, faults))
                self._remaining_count -= results[-1].sent
        return sum_counts(results)

    def kill_worker(self):
        self._choose_worker().kill()

    def freeze_worker(self):
        worker = self._choose_worker()
        worker.send_signal(signal.SIGSTOP)
        self._sleep(self._random.uniform(0.5, 2) * LEASE_SECONDS)
        worker.send_signal(signal.SIGCONT)

    def replace_worker(self):
        worker = self._choose_worker()
        worker.terminate()
        # If a poison message kills it first, it is restarted like any killed worker.
        if worker.wait(60) == 0:
            self._harness.start_worker(*worker.arguments)

    def send_poison(self):
        self._harness.try_to_send(1, Poison)

    def _generate_faults(self, deployment):
        """After the first two, each fault occurs once before any occurs again."""
        yield from (deployment.faults[0], self.kill_worker)
        faults = [self.kill_worker, self.freeze_worker, self.replace_worker, self.send_poison, *deployment.faults]
        while True:
            yield from self._random.sample(faults, len(faults))

    def _run_round(self, dsn, faults):
        directory = Path(tempfile.mkdtemp(prefix=f"stampbus-soak-{self._name}-"))
        self._log(f"logs, kept if the round fails: {directory}")
        store_dsn = f"sqlite:///{directory}/store.db" if dsn.startswith("amqp") else None
        harness = WorkerHarness(directory, dsn, app="tests.soak.app:app", store_dsn=store_dsn, timeout=3)
        with harness as self._harness, ThreadPoolExecutor(1) as executor:
            self._publications = Publications(harness)
            self._ledger = Ledger(harness)
            self._harness.set_up()
            for worker in (self._harness.start_worker(), self._harness.start_worker("--concurrency=4")):
                worker.wait_until_ready()
            stop_event = threading.Event()
            producer = executor.submit(self._produce, min(self._remaining_count, ROUND_MESSAGE_COUNT), stop_event)
            try:
                self._inject_faults(faults, producer)
            finally:
                stop_event.set()
            producer.result()
            self._ledger.wait_until_complete()
            self._publications.wait_until_complete()
            self.publication_results.append(publication_result := self._publications.count_copies())
            counts = self._harness.drain_and_count()
            self.ledger_results.append(ledger_result := self._ledger.count_effects())
        if is_successful(counts) and ledger_result.is_successful and publication_result.is_successful:
            shutil.rmtree(directory)
        else:
            self._log(f"FAILED: {counts}, {ledger_result}, {publication_result}")
        return counts

    def _inject_faults(self, faults, producer):
        while self._remaining_seconds > 0 and not producer.done():
            started_at = time.monotonic()
            self._sleep(self._random.uniform(0.5, 1.5) * self._fault_interval)
            fault = next(faults)
            self._log(f"{fault.__name__:<20}{len(self._harness.sent):,} sent")
            fault()
            self.fault_count += 1
            self._remaining_seconds -= time.monotonic() - started_at

    def _produce(self, message_count, stop_event):
        """A batch whose dispatch raises is not counted as sent."""
        harness, rejected_count = self._harness, 0
        while len(harness.sent) < message_count and not stop_event.is_set():
            if len(harness.sent) - len(harness.event_log.get_counts("done")) - rejected_count > MAX_BACKLOG:
                stop_event.wait(0.05)
            elif harness.try_to_send(PLAIN_BATCH_SIZE):
                self._ledger.try_to_send(2)
                self._publications.try_to_publish(20, is_keyed=False)
                self._publications.try_to_publish(5, is_keyed=True)
                harness.try_to_send(10, stamps=[DelayStamp(1500)])
                rejected_count += bool(harness.try_to_send(1, Rejected))
                for message_class, *fields in ([Flaky], [Slow, 0.005], [AsyncSlow, 0.005]):
                    harness.try_to_send(1, message_class, *fields)
                self._try_to_send_keyed()
            else:
                stop_event.wait(0.2)

    def _try_to_send_keyed(self):
        """One message for each ordering key. One in fifty is retried once."""
        messages = [
            self._harness.create_message(Keyed, f"key-{key}", f"tenant-{key % 5}", retries=int(key % 50 == 0))
            for key in range(KEY_COUNT)
        ]
        with suppress(TransportError):
            self._harness.send_keyed(messages, limit=20)

    def _choose_worker(self):
        fraction = self._random.random()
        while not (workers := self._harness.running_workers):
            self._sleep(0.1)
        return workers[int(fraction * len(workers))]

    def _sleep(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._harness.replace_killed_workers()
            time.sleep(0.1)

    def _log(self, text):
        print(f"{time.strftime('%H:%M:%S')} {self._name}: {text}", file=sys.stderr, flush=True)
