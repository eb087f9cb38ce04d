topics:
  events: sqlite:///shop.db

transports:
  async:
    dsn: sqlite:///shop.db
    retry_strategy: {max_retries: 3, delay: 500, multiplier: 2}
    subscriptions: {events: shop.events.*}
  failed: sqlite:///shop.db

routing:
  shop.messages.PlaceOrder: async
  shop.messages.SendReceipt: async
  shop.events.*: events
