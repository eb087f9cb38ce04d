# Every field of every v1alpha1 resource that users write. record_operator.py adds a FailedMessage and the statuses.
apiVersion: stampbus.io/v1alpha1
kind: MessageApp
metadata: {name: shop, namespace: prod, uid: app-uid, generation: 3}
spec:
  image: example/shop:1
  entrypoint: shop:app
  env:
    - {name: REGION, value: eu}
    - {name: TOKEN, valueFrom: {secretKeyRef: {name: shop, key: token}}}
  envFrom: [{configMapRef: {name: shop}}]
  resources: {limits: {memory: 256Mi}}
  podTemplate: {spec: {serviceAccountName: shop}}
  buses:
    commands: {middleware: [validation], defaultMiddleware: true, allowNoHandlers: false, allowNoSenders: false}
    events: {allowNoHandlers: true}
  defaultBus: commands
  failureTransport: dead
  store: state
  failedMessages: {limit: 50, includePayload: true}
  tracing:
    endpoint: http://jaeger:4318
    serviceName: shop
    sampleRatio: 0.25
    headersFrom: {secretKeyRef: {name: shop, key: otlp}}
---
apiVersion: stampbus.io/v1alpha1
kind: MessageTransport
metadata: {name: shop-orders, namespace: prod}
spec:
  app: shop
  name: orders
  dsnFrom: {secretKeyRef: {name: brokers, key: rabbitmq}}
  caFrom: {secretKeyRef: {name: brokers, key: ca.crt}}
  options: {queue_name: orders, queue_type: quorum, redeliver_timeout: 20}
  serializer: native
  retryStrategy: {maxRetries: 5, delay: 2000, multiplier: 3, maxDelay: 60000, jitter: 0.2}
  failureTransport: dead
  rateLimit: {limit: 10, interval: 2}
  batch: {size: 20, wait: 500}
  outbox: outbox
  store: state
  schedules:
    nightly:
      {message: shop.Report, fields: {label: sales}, cron: '30 2 * * *', timezone: Europe/Berlin, catchUp: false, bus: events}
    frequent: {message: shop.Report, every: 300}
  consumer:
    enabled: true
    autoscale: false
    minReplicas: 1
    maxReplicas: 7
    messagesPerReplica: 30
    idleSeconds: 90
    concurrency: 4
    gracePeriodSeconds: 120
    resources: {limits: {memory: 512Mi}}
    limit: 10000
    timeLimit: 3600
    memoryLimit: 256M
    failureLimit: 100
---
apiVersion: stampbus.io/v1alpha1
kind: MessageTransport
metadata: {name: dead, namespace: prod}
spec: {app: shop, dsnFrom: {secretKeyRef: {name: brokers, key: redis}}}
---
apiVersion: stampbus.io/v1alpha1
kind: MessageTransport
metadata: {name: state, namespace: prod}
spec: {app: shop, dsn: 'redis://redis'}
---
apiVersion: stampbus.io/v1alpha1
kind: MessageTransport
metadata: {name: invoices, namespace: prod}
spec: {app: shop, dsn: 'redis://redis', serializer: symfony}
---
apiVersion: stampbus.io/v1alpha1
kind: MessageTransport
metadata: {name: outbox, namespace: prod}
spec: {app: shop, dsn: 'postgresql://postgres/shop'}
---
apiVersion: stampbus.io/v1alpha1
kind: MessageRoute
metadata: {name: orders, namespace: prod}
spec: {app: shop, messages: [shop.order, shop.events.*], transports: [orders, state]}
---
apiVersion: stampbus.io/v1alpha1
kind: FailedMessageRetry
metadata: {name: retry-orders, namespace: prod}
spec:
  app: shop
  action: retry
  filter: {type: shop.order, error: timeout, transport: orders, since: '2026-01-01T00:00:00Z', until: '2026-02-01T00:00:00Z'}
  to: state
  rate: 2.5
  dryRun: true
