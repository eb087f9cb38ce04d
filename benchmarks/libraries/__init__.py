"""One module per library, imported by its producer and its worker but never by the runner.

A module has `send(order)`, and may have `connect()`, `send_many(orders)` and `disconnect()`, each `def` or `async def`.
It may have `run`, to replace `asyncio.run`. Its handler calls `record_call`. registry.py has its worker command.

Peers get their fastest settings that keep acks after handling, persistence and publisher confirms, and that still
give the handler a typed message. Prefetching, encoders, event loops and middleware are chosen for speed alone.
"""
