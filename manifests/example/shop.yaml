apiVersion: stampbus.io/v1alpha1
kind: MessageApp
metadata:
  name: shop
spec:
  # The Dockerfile's `example` target.
  image: stampbus-example:dev
  entrypoint: shop:app
  resources:
    requests: {cpu: 20m, memory: 96Mi}
    limits: {memory: 256Mi}
---
apiVersion: stampbus.io/v1alpha1
kind: MessageTransport
metadata:
  name: async
spec:
  app: shop
  dsnFrom:
    secretKeyRef: {name: brokers, key: dsn}
  retryStrategy: {maxRetries: 3, delay: 500, multiplier: 2}
  consumer: {minReplicas: 0, maxReplicas: 5, messagesPerReplica: 20, idleSeconds: 60}
---
# By this name, it holds the failures of all the app's transports.
apiVersion: stampbus.io/v1alpha1
kind: MessageTransport
metadata:
  name: failed
spec:
  app: shop
  dsnFrom:
    secretKeyRef: {name: brokers, key: dsn}
---
apiVersion: stampbus.io/v1alpha1
kind: MessageRoute
metadata:
  name: orders
spec:
  app: shop
  messages: [shop.messages.PlaceOrder, shop.messages.SendReceipt, "shop.events.*"]
  transports: [async]
