"""The `inbox` middleware: a message's database effects commit once, together with the messages that it dispatches."""
