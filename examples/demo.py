"""Runs the shop on SQLite with a real worker: a success, a retry with backoff, and a failure that is retried."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).parent.absolute()
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": str(EXAMPLES),
    "STAMPBUS_APP": "shop:app",
    "STAMPBUS_CONFIG": "stampbus.yaml",
    "STAMPBUS_LOG_FORMAT": "text",
}
STAMPBUS_COMMAND = [sys.executable, "-m", "stampbus"]


def run_stampbus(*arguments: str, quiet: bool = False) -> str:
    output = subprocess.check_output([*STAMPBUS_COMMAND, *arguments], env=ENVIRONMENT, text=True, timeout=30)
    if not quiet:
        print(f"$ stampbus {shlex.join(arguments)}\n{output}", end="", flush=True)
    return output


def place_order(order_id: int, email: str) -> None:
    fields = json.dumps({"order_id": order_id, "email": email, "total": "19.90"})
    run_stampbus("dispatch", "shop.messages.PlaceOrder", fields, f"--correlation-id=order-{order_id}")


def print_log(worker: subprocess.Popen[str], until: str) -> None:
    for line in worker.stderr or ():
        print(f"  worker | {line}", end="", flush=True)
        if until in line:
            return
    sys.exit(f"The worker exited before it logged {until!r}")


def main() -> None:
    print("$ stampbus consume async &")
    command = [*STAMPBUS_COMMAND, "consume", "async", "--time-limit=60"]
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as worker:
        try:
            print_log(worker, until="Consuming")

            print("\n1. An order is placed, and its receipt is mailed.\n")
            place_order(1, "customer@example.com")
            print_log(worker, until="Closed order 1")

            print("\n2. The mail server is busy. The receipt is retried, with exponential backoff.\n")
            place_order(2, "busy@example.com")
            print_log(worker, until="Closed order 2")

            print("\n3. A mailbox is full. The receipt goes to the failure transport.\n")
            place_order(3, "full@example.com")
            print_log(worker, until="Kept as failure")
            while not (failures := json.loads(run_stampbus("failed", "show", "--format=json", quiet=True))):
                if worker.poll() is not None:
                    sys.exit("The worker exited before it stored the failure")
            run_stampbus("failed", "show")

            print("\n4. The mailbox has been emptied, so the failure is retried.\n")
            Path("mailbox-emptied").touch()
            run_stampbus("failed", "retry", failures[0]["id"], "--force")
            print_log(worker, until="Closed order 3")
        finally:
            worker.terminate()
        print_log(worker, until="Stopping")
    print()
    run_stampbus("stats")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        shutil.copy(EXAMPLES / "stampbus.yaml", directory)  # The SQLite path is relative to this file.
        main()
