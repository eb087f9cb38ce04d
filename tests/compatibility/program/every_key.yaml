# Every configuration key, built-in middleware and transport option of the released commit. Nothing connects to these.
revision: first
default_bus: commands
failure_transport: failed
store: redis
buses:
  commands: {middleware: [validation, transaction], allow_no_handlers: false, allow_no_senders: false}
  events: {default_middleware: {enabled: true, allow_no_handlers: true, allow_no_senders: true}}
  queries: {default_middleware: allow_no_handlers}
  manual:
    default_middleware: false
    middleware:
      [bus_name, correlation, dispatch_after_current_bus, deduplicate, doctrine_transaction, send_message, handle_message]
transports:
  failed: 'sqlite:///bus.db'
  memory: 'in-memory://'
  sync: 'sync://'
  redis:
    dsn: 'rediss://127.0.0.1'
    serializer: native
    failure_transport: failed
    store: postgres
    outbox: postgres
    rate_limit: {limit: 10, interval: 2}
    batch: {size: 20, wait: 500}
    retry_strategy: {max_retries: 5, delay: 1000, multiplier: 3, max_delay: 60000, jitter: 0.2}
    options:
      queue_name: orders
      auto_setup: false
      timeout: 5
      redeliver_timeout: 20
      handler_timeout: 60
      unknown_type_grace: 100
      group: shop
      dbindex: 2
      max_connections: 4
      sentinel_master: main
      sentinel_username: sentinel
      sentinel_password: example-sentinel-password
      ssl_verify: true
      ssl_ca_file: every_key.yaml
      ssl_cert_file: every_key.yaml
      ssl_key_file: every_key.yaml
      ssl_key_password: example-key-password
  rabbitmq:
    dsn: 'amqps://127.0.0.1'
    retry_strategy: {service: timeouts}
    options: {queue_type: classic, cacert: every_key.yaml, cert: every_key.yaml, key: every_key.yaml, verify: true}
  symfony: {dsn: 'amqp://127.0.0.1/%2f/invoices', serializer: symfony}
  postgres:
    dsn: 'postgresql://127.0.0.1/shop'
    options:
      table_name: messages
      use_notify: false
      pgbouncer: false
      pool_size: 2
      application_name: shop
      channel_binding: require
      connect_timeout: 5
      options: '-c search_path=shop'
      sslmode: verify-full
      sslrootcert: every_key.yaml
      sslcert: every_key.yaml
      sslkey: every_key.yaml
      sslcrl: every_key.yaml
      target_session_attrs: primary
routing:
  shop.order: redis
  shop.events.*: [redis, rabbitmq]
schedules:
  nightly:
    message: shop.Report
    fields: {label: sales}
    cron: '30 2 * * *'
    timezone: Europe/Berlin
    catch_up: false
    transport: redis
    bus: events
  frequent: {message: shop.Report, every: 300, transport: redis}
