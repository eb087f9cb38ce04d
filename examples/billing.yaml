topics:
  events: sqlite:///shop.db

transports:
  billing:
    dsn: sqlite:///shop.db
    subscriptions: {events: shop.events.ReceiptSent}
