buses:
  default: {middleware: [transaction, inbox]}

transports:
  async: sqlite:///orders.db  # Django's database

routing:
  orders.messages.*: async
