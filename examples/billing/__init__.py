"""A second service, which subscribes to the shop's events and imports none of its code.

Run its worker with `stampbus consume billing --app billing:app --config billing.yaml`.
"""

from billing.handlers import handlers
from billing.ledger import LedgerSettings, open_ledger
from stampbus import App

app = App()
app.register_provider(LedgerSettings)
app.register_provider(open_ledger)
app.include_handlers(handlers)
