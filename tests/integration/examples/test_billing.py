"""The shop and the billing service as separate processes, and the commands that show and change subscriptions."""

import json
import shutil
import sqlite3
from contextlib import closing

from tests.integration.examples.programs import EXAMPLES, ProcessRunner
from tests.support.polling import wait_until

SHOP = "-m", "stampbus", "--app", "shop:app", "--config", "stampbus.yaml"
BILLING = "-m", "stampbus", "--app", "billing:app", "--config", "billing.yaml"


def test_billing_receives_what_the_shop_published_while_it_was_down(tmp_path):
    for name in ("stampbus.yaml", "billing.yaml"):
        shutil.copy(EXAMPLES / name, tmp_path)
    with ProcessRunner(tmp_path, PYTHONPATH=EXAMPLES, STAMPBUS_LOG_FORMAT="json") as runner:
        assert "billing subscribed to events: shop.events.ReceiptSent" in runner.run(*BILLING, "setup")
        fields = json.dumps({"order_id": 7, "email": "ann@example.com", "total": "19.90"})
        runner.run(*SHOP, "dispatch", "shop.messages.PlaceOrder", fields, "--correlation-id=request-7")
        runner.run(*SHOP, "consume", "async", "--limit=3", "--time-limit=60")

        stats = json.loads(runner.run(*BILLING, "stats", "--format=json"))
        subscriptions = {"async": ["shop.events.*"], "billing": ["shop.events.ReceiptSent"]}
        assert (stats["billing"]["ready"], stats["events"]) == (1, {"unmatched": 0, "subscriptions": subscriptions})
        assert "events billing shop.events.ReceiptSent" in " ".join(runner.run(*BILLING, "debug").split())

        runner.start("billing", *BILLING, "consume", "billing")
        wait_until(lambda: "Billed order 7" in runner.read_log("billing"), 60)
        [record] = [json.loads(line) for line in runner.read_log("billing").splitlines() if "Billed order" in line]
        assert record["correlation_id"] == "request-7"

        assert "billing unsubscribed from events" in runner.run(*SHOP, "setup", "--unsubscribe", "events", "billing")
        assert " ".join(runner.run(*SHOP, "stats", "events").split()).endswith("events 0 async shop.events.*")

    with closing(sqlite3.connect(tmp_path / "billing.db")) as ledger:
        assert ledger.execute("SELECT order_id FROM billed_orders").fetchall() == [(7,)]
