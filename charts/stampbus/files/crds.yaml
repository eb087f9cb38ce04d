# Written by `stampbus-operator crds` from the models in operator/stampbus_operator/api/v1alpha1.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: messageapps.stampbus.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: stampbus.io
  scope: Namespaced
  names:
    kind: MessageApp
    plural: messageapps
    singular: messageapp
    shortNames:
    - mapp
    categories:
    - stampbus
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 0
    - name: Transports
      type: integer
      jsonPath: .status.transports
      priority: 0
    - name: Replicas
      type: integer
      jsonPath: .status.replicas
      priority: 0
    - name: Failed
      type: integer
      jsonPath: .status.failed
      priority: 0
    - name: Stranded
      type: string
      jsonPath: .status.stranded[0].transport
      priority: 0
    - name: Rolled-out
      type: string
      jsonPath: .status.conditions[?(@.type=="RolledOut")].status
      priority: 0
    - name: Observed
      type: date
      jsonPath: .status.observedAt
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Image
      type: string
      jsonPath: .spec.image
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: 'An application that handles messages: its image, its buses, and what its consumers share.'
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
          spec:
            description: The desired state of the MessageApp.
            properties:
              image:
                description: The image that consumers run. It has `stampbus` on its PATH, and a numeric user other than root.
                maxLength: 1000
                pattern: ^[!-~]+$
                type: string
              entrypoint:
                description: Where the App is, as module:attribute.
                maxLength: 300
                pattern: ^[A-Za-z_][A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$
                type: string
              env:
                description: Environment variables for consumers.
                items:
                  properties:
                    name:
                      description: The variable's name.
                      maxLength: 200
                      minLength: 1
                      type: string
                    value:
                      type: string
                      description: Its value.
                    valueFrom:
                      type: object
                      description: Where its value comes from, as in a container.
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: give value or valueFrom, not both
                    rule: '!(has(self.value) && has(self.valueFrom))'
                maxItems: 500
                type: array
              envFrom:
                description: Sources of environment variables, as in a container.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                type: array
              resources:
                type: object
                description: Requests and limits for each consumer, as in a container.
                x-kubernetes-preserve-unknown-fields: true
              podTemplate:
                type: object
                description: A strategic merge patch for the consumers' pod template. The container is `consumer`.
                x-kubernetes-preserve-unknown-fields: true
              buses:
                maxProperties: 32
                type: object
                description: The buses, by name. By default there is one.
                additionalProperties:
                  properties:
                    middleware:
                      description: Middleware by name, outermost first.
                      items:
                        maxLength: 200
                        minLength: 1
                        type: string
                      maxItems: 64
                      type: array
                    defaultMiddleware:
                      default: true
                      description: Whether the bus has the middleware that sends and handles.
                      type: boolean
                    allowNoHandlers:
                      default: false
                      description: Whether a message may have no handler, as an event may.
                      type: boolean
                    allowNoSenders:
                      default: true
                      description: Whether a message with no route is handled at once. If false, dispatching it is an error.
                      type: boolean
                  type: object
              defaultBus:
                maxLength: 200
                minLength: 1
                type: string
                description: The bus that `app.dispatch` uses.
              failureTransport:
                maxLength: 100
                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                type: string
                description: Where failures go. By default, the transport named `failed`, or else one queue per transport.
              store:
                maxLength: 100
                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                type: string
                description: The Redis or PostgreSQL transport for rate limits, schedules and unique keys. By default, each
                  uses itself.
              failedMessages:
                properties:
                  limit:
                    default: 500
                    description: 'How many failures appear as FailedMessage resources: the newest of each kind, then the newest
                      of all.'
                    maximum: 500
                    minimum: 0
                    type: integer
                  includePayload:
                    default: false
                    description: Whether they include the start of the message's body. Everyone who may read them can see
                      it.
                    type: boolean
                type: object
                default: {}
                description: How failures appear in kubectl.
              tracing:
                properties:
                  endpoint:
                    description: The collector's OTLP/HTTP address, such as http://jaeger:4318.
                    maxLength: 2000
                    pattern: ^https?://[^@ \t\r\n]+$
                    type: string
                  serviceName:
                    maxLength: 200
                    minLength: 1
                    type: string
                    description: The service name on spans. By default, the name of each consumer's Deployment.
                  sampleRatio:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: The fraction of new traces to sample. A message inherits its sender's sampling decision.
                      By default, 1.
                  headersFrom:
                    properties:
                      secretKeyRef:
                        properties:
                          name:
                            description: The Secret's name.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                            type: string
                          key:
                            description: The key within it.
                            maxLength: 253
                            pattern: ^[-._a-zA-Z0-9]+$
                            type: string
                        required:
                        - name
                        - key
                        type: object
                        description: A key of a Secret in this namespace.
                    required:
                    - secretKeyRef
                    type: object
                    description: Headers for the collector, as comma-separated key=value pairs.
                required:
                - endpoint
                type: object
                description: Where consumers send their spans.
            required:
            - image
            - entrypoint
            type: object
            x-kubernetes-validations:
            - message: several buses need a defaultBus
              rule: '!has(self.buses) || size(self.buses) < 2 || has(self.defaultBus)'
            - message: defaultBus must be one of buses
              rule: '!has(self.buses) || !has(self.defaultBus) || self.defaultBus in self.buses'
          status:
            description: The state that the operator last observed.
            properties:
              observedGeneration:
                type: integer
                description: The generation that the operator last acted on.
              conditions:
                description: The resource's state. When Ready is false, its reason and message say why.
                items:
                  properties:
                    type:
                      description: The condition's type.
                      type: string
                    status:
                      description: Whether the condition is met.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The machine-readable cause.
                      type: string
                    message:
                      default: ''
                      description: The human-readable cause.
                      type: string
                    observedGeneration:
                      type: integer
                      description: The generation that it describes.
                    lastTransitionTime:
                      format: date-time
                      type: string
                      description: When `status` last changed.
                  required:
                  - type
                  - status
                  - reason
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedAt:
                format: date-time
                type: string
                description: Refreshed every minute. If it is older, no operator is acting, and the statuses of the app are
                  stale.
              revision:
                type: string
                description: The revision of the applied configuration.
              transports:
                type: integer
                description: The number of transports in the applied configuration.
              replicas:
                type: integer
                description: The total number of consumer replicas.
              failed:
                type: integer
                description: The total number of failures, including those without a FailedMessage resource.
              topErrors:
                items:
                  properties:
                    type:
                      description: The message's type.
                      type: string
                    errorClass:
                      description: The exception's class.
                      type: string
                    count:
                      description: How many failures have both.
                      type: integer
                  required:
                  - type
                  - errorClass
                  - count
                  type: object
                type: array
                description: The most frequent combinations of message type and exception class.
              unroutedMessages:
                items:
                  type: string
                type: array
                description: Messages that the workers know and no route matches. They are handled in the process that dispatches
                  them.
              stranded:
                items:
                  properties:
                    transport:
                      description: The name under which the queue stays in the configuration.
                      type: string
                    messages:
                      type: integer
                      description: How many messages it holds. Absent while its broker cannot be read.
                    ticket:
                      type: string
                      description: The value of the annotation stampbus.io/forget that removes the queue from the configuration.
                    advice:
                      description: The cause, and the command that moves the messages.
                      type: string
                  required:
                  - transport
                  - advice
                  type: object
                type: array
                description: Queues of transports that were deleted or moved to another broker, until they are empty.
            type: object
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: messagetransports.stampbus.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: stampbus.io
  scope: Namespaced
  names:
    kind: MessageTransport
    plural: messagetransports
    singular: messagetransport
    shortNames:
    - mt
    categories:
    - stampbus
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    selectableFields:
    - jsonPath: .spec.app
    additionalPrinterColumns:
    - name: App
      type: string
      jsonPath: .spec.app
      priority: 0
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 0
    - name: Ready
      type: integer
      jsonPath: .status.ready
      priority: 0
    - name: In-flight
      type: integer
      jsonPath: .status.inFlight
      priority: 0
    - name: Delayed
      type: integer
      jsonPath: .status.delayed
      priority: 0
    - name: Failed
      type: integer
      jsonPath: .status.failed
      priority: 0
    - name: Replicas
      type: integer
      jsonPath: .status.replicas
      priority: 0
    - name: Degraded
      type: string
      jsonPath: .status.conditions[?(@.type=="Degraded")].status
      priority: 0
    - name: Oldest
      type: date
      jsonPath: .status.oldestReadyAt
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Parked
      type: integer
      jsonPath: .status.parked
      priority: 1
    - name: Blocked-keys
      type: integer
      jsonPath: .status.blockedKeys
      priority: 1
    - name: Subscriptions
      type: string
      jsonPath: .spec.subscriptions
      priority: 1
    - name: Queue
      type: string
      jsonPath: .status.queue
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: A queue on Redis, RabbitMQ or PostgreSQL, and the consumers that are scaled to its depth.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
          spec:
            description: The desired state of the MessageTransport.
            properties:
              app:
                description: The MessageApp that it belongs to, in this namespace.
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: cannot be changed; create another resource
                  rule: self == oldSelf
              name:
                maxLength: 100
                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                type: string
                description: The name that routes and code use for it. By default, the resource's name.
              dsn:
                maxLength: 2000
                type: string
                x-kubernetes-validations:
                - message: must start with sync://, or with the scheme of a network broker, such as redis://
                  rule: self.matches('^[a-z][a-z0-9+-]*://') && !self.matches('^(sqlite|in-memory|doctrine)[:+]')
                - message: put credentials in a Secret, named by dsnFrom, and options in options
                  rule: '!self.matches(''[@?]'')'
                description: The address of a broker that needs no credentials.
              dsnFrom:
                properties:
                  secretKeyRef:
                    properties:
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      key:
                        description: The key within it.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                    required: &id001
                    - name
                    - key
                    type: object
                    description: A key of a Secret in this namespace.
                required: &id002
                - secretKeyRef
                type: object
                description: The Secret that holds the broker's address and credentials.
              caFrom:
                properties:
                  secretKeyRef:
                    properties:
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      key:
                        description: The key within it.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                    required: *id001
                    type: object
                    description: A key of a Secret in this namespace.
                required: *id002
                type: object
                description: The certificates, in PEM, of a private CA that signed the broker's certificate.
              options:
                description: The queue's options, as in stampbus.yaml. `queue_name` is <namespace>.<resource name> by default.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              serializer:
                maxLength: 200
                minLength: 1
                type: string
                description: 'The wire format: native (the default), symfony, or a serializer installed in the operator and
                  the app.'
              retryStrategy:
                properties:
                  maxRetries:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: How many times a failed message is tried again. By default, 3.
                  delay:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: Milliseconds before the first retry. By default, 1000.
                  multiplier:
                    minimum: 1
                    type: number
                    description: What each delay is multiplied by to give the next. By default, 2.
                  maxDelay:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: The longest delay in milliseconds. By default 0, which sets no limit.
                  jitter:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: The fraction of a delay by which it varies at random. By default, 0.1.
                type: object
                description: When a message whose handler failed is tried again.
              failureTransport:
                maxLength: 100
                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                type: string
                description: Where its failures go, in place of the app's choice.
              rateLimit:
                properties:
                  limit:
                    description: The maximum number of messages that start in each interval, over all replicas.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  interval:
                    minimum: 0.001
                    type: number
                    description: In seconds. By default, 1.
                required:
                - limit
                type: object
                description: How fast its messages may be handled.
              batch:
                properties:
                  size:
                    maximum: 1000
                    minimum: 1
                    type: integer
                    description: How many messages a batch handler is called with. By default, 100.
                  wait:
                    maximum: 600000
                    minimum: 0
                    type: integer
                    description: Milliseconds after which it is called with fewer. By default, 1000.
                type: object
                description: How its messages are gathered for batch handlers.
              circuitBreaker:
                properties:
                  failureRatio:
                    maximum: 1
                    minimum: 0.01
                    type: number
                    description: The fraction of a worker's last minimumAttempts attempts that must fail to pause it. By default,
                      0.9.
                  minimumAttempts:
                    maximum: 1000000
                    minimum: 1
                    type: integer
                    description: By default, 20.
                  pauseSeconds:
                    maximum: 86400
                    minimum: 0.1
                    type: number
                    description: The interval at which a paused worker tries one message. By default, 30.
                type: object
                description: Pauses consumption while most attempts fail, so that messages keep their retries.
              claimCheck:
                properties:
                  url:
                    description: 'Where large bodies are stored: s3://BUCKET/PREFIX, or file:///DIRECTORY on a volume that
                      all pods mount.'
                    maxLength: 2000
                    pattern: ^(file:///|s3://)[^@?]+$
                    type: string
                  threshold:
                    maxLength: 20
                    pattern: ^[1-9][0-9]*[KMG]$
                    type: string
                    description: A larger body travels as a reference. By default, 256K.
                  maxSize:
                    maxLength: 20
                    pattern: ^[1-9][0-9]*[KMG]$
                    type: string
                    description: The largest body. By default, 128M.
                  options:
                    type: object
                    description: Arguments of s3fs, such as endpoint_url. Credentials go in the pods' environment.
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - url
                type: object
                description: Where its large message bodies are stored.
              outbox:
                maxLength: 100
                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                type: string
                description: A PostgreSQL transport that takes its messages first, within the sender's transaction.
              store:
                maxLength: 100
                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                type: string
                description: The Redis or PostgreSQL transport that keeps its rate limit, schedules and unique keys, in place
                  of the app's.
              schedules:
                maxProperties: 100
                type: object
                description: Messages to send to it on a schedule, by name.
                additionalProperties:
                  properties:
                    message:
                      description: The message's wire name.
                      maxLength: 300
                      minLength: 1
                      type: string
                    fields:
                      type: object
                      description: The message's fields.
                      x-kubernetes-preserve-unknown-fields: true
                    cron:
                      maxLength: 300
                      minLength: 1
                      type: string
                      description: Minute, hour, day, month and weekday.
                    timezone:
                      maxLength: 300
                      minLength: 1
                      type: string
                      description: The zone of `cron`, such as Europe/Berlin. By default, UTC.
                    every:
                      maximum: 2147483647
                      minimum: 1
                      type: integer
                      description: Seconds between messages.
                    catchUp:
                      type: boolean
                      description: Whether one message is sent for all missed ticks. By default, true.
                    bus:
                      maxLength: 300
                      minLength: 1
                      type: string
                      description: The bus that handles it. By default, the default bus.
                  required:
                  - message
                  type: object
                  x-kubernetes-validations:
                  - message: give either cron or every
                    rule: has(self.cron) != has(self.every)
                  - message: a timezone goes with cron
                    rule: has(self.cron) || !has(self.timezone)
              subscriptions:
                maxProperties: 32
                type: object
                description: For each of the app's MessageTopics, the wire names and prefixes, such as orders.*, that this
                  queue receives.
                additionalProperties:
                  items:
                    maxLength: 300
                    minLength: 1
                    pattern: ^[^*]*\*?$
                    type: string
                  maxItems: 200
                  minItems: 1
                  type: array
              sendOnly:
                default: false
                description: Whether the queue belongs to another app, so that it is only sent to. It requires `options.queue_name`.
                type: boolean
              consumer:
                properties:
                  enabled:
                    default: true
                    description: Whether the transport has a Deployment of consumers. A failure transport never has one.
                    type: boolean
                  autoscale:
                    default: true
                    description: Whether the operator sets the replicas. If false, KEDA, an HPA or you may.
                    type: boolean
                  minReplicas:
                    default: 0
                    description: The minimum number of consumers.
                    maximum: 1000
                    minimum: 0
                    type: integer
                  maxReplicas:
                    default: 10
                    description: The maximum number of consumers.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  messagesPerReplica:
                    default: 20
                    description: How many ready and in-flight messages require one consumer. At least `concurrency` is assumed.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  targetLatencySeconds:
                    maximum: 86400
                    minimum: 1
                    type: integer
                    description: How long a message may wait for a consumer. If set, it sizes the Deployment in place of messagesPerReplica.
                  idleSeconds:
                    default: 60
                    description: 'The stabilization window: how long a consumer must have been unneeded before it is stopped.'
                    maximum: 3600
                    minimum: 1
                    type: integer
                  concurrency:
                    default: 1
                    description: How many messages each worker process handles at once.
                    maximum: 1000
                    minimum: 1
                    type: integer
                  processes:
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: give 1 to 1024, or auto
                      rule: 'type(self) == int ? self >= 1 && self <= 1024 : self == ''auto'''
                    description: The number of worker processes in each pod, or auto for one per CPU of its limit. By default,
                      1.
                  gracePeriodSeconds:
                    default: 3600
                    description: How long running handlers may take to finish when their pod is stopped. An idle pod stops
                      at once.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  image:
                    maxLength: 1000
                    pattern: ^[!-~]+$
                    type: string
                    description: The image, in place of the app's.
                  env:
                    items:
                      properties:
                        name:
                          description: The variable's name.
                          maxLength: 200
                          minLength: 1
                          type: string
                        value:
                          type: string
                          description: Its value.
                        valueFrom:
                          type: object
                          description: Where its value comes from, as in a container.
                          x-kubernetes-preserve-unknown-fields: true
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - message: give value or valueFrom, not both
                        rule: '!(has(self.value) && has(self.valueFrom))'
                    maxItems: 500
                    type: array
                    description: Environment variables, added to the app's. They replace those with the same name.
                  envFrom:
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    type: array
                    description: Sources of environment variables, appended to the app's.
                  podTemplate:
                    type: object
                    description: A strategic merge patch for the pod template, applied after the app's.
                    x-kubernetes-preserve-unknown-fields: true
                  resources:
                    type: object
                    description: Requests and limits, in place of the app's.
                    x-kubernetes-preserve-unknown-fields: true
                  limit:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Restart the worker process after this many messages.
                  timeLimit:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Restart the worker process after this many seconds.
                  memoryLimit:
                    maxLength: 20
                    pattern: ^[1-9][0-9]*[KMG]$
                    type: string
                    description: Restart the worker process once it uses this much memory, such as 256M.
                  failureLimit:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Restart the worker process after this many failed attempts.
                type: object
                x-kubernetes-validations:
                - message: minReplicas must not exceed maxReplicas
                  rule: '!has(self.minReplicas) || self.minReplicas <= self.maxReplicas'
                default: {}
                description: The pods that handle its messages.
            required:
            - app
            type: object
            x-kubernetes-validations:
            - message: give dsn or dsnFrom
              rule: has(self.dsn) != has(self.dsnFrom)
          status:
            description: The state that the operator last observed.
            properties:
              observedGeneration:
                type: integer
                description: The generation that the operator last acted on.
              conditions:
                description: The resource's state. When Ready is false, its reason and message say why.
                items:
                  properties:
                    type:
                      description: The condition's type.
                      type: string
                    status:
                      description: Whether the condition is met.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The machine-readable cause.
                      type: string
                    message:
                      default: ''
                      description: The human-readable cause.
                      type: string
                    observedGeneration:
                      type: integer
                      description: The generation that it describes.
                    lastTransitionTime:
                      format: date-time
                      type: string
                      description: When `status` last changed.
                  required:
                  - type
                  - status
                  - reason
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              queue:
                type: string
                description: The queue's name on the broker.
              ready:
                type: integer
                description: Messages that wait for a consumer.
              inFlight:
                type: integer
                description: Messages that consumers hold.
              oldestReadyAt:
                format: date-time
                type: string
                description: Since when the oldest ready message has waited. On RabbitMQ, when the backlog last shrank.
              delayed:
                type: integer
                description: Messages that are not due yet, retries included.
              parked:
                type: integer
                description: Messages that wait for others with their ordering key or concurrency key.
              blockedKeys:
                type: integer
                description: Ordering keys that wait for a failure to be retried or discarded.
              failed:
                type: integer
                description: Failures that came from this transport, or that it holds if it is a failure transport.
              replicas:
                type: integer
                description: The desired number of consumers.
              readyReplicas:
                type: integer
                description: How many consumers are running and ready.
            type: object
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: messageroutes.stampbus.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: stampbus.io
  scope: Namespaced
  names:
    kind: MessageRoute
    plural: messageroutes
    singular: messageroute
    shortNames:
    - mroute
    categories:
    - stampbus
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    selectableFields:
    - jsonPath: .spec.app
    additionalPrinterColumns:
    - name: App
      type: string
      jsonPath: .spec.app
      priority: 0
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 0
    - name: Transports
      type: string
      jsonPath: .spec.transports
      priority: 0
    - name: Unmatched
      type: string
      jsonPath: .status.unmatched[0].message
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Messages
      type: string
      jsonPath: .spec.messages
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Which transports some messages are sent to. A change reaches running pods without a restart.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
          spec:
            description: The desired state of the MessageRoute.
            properties:
              app:
                description: The MessageApp that it belongs to, in this namespace.
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: cannot be changed; create another resource
                  rule: self == oldSelf
              messages:
                description: Classes, base classes or wire names, a prefix such as shop.events.*, or * for everything else.
                items:
                  maxLength: 300
                  minLength: 1
                  pattern: ^[^ \t\r\n*%]*\*?$
                  type: string
                maxItems: 200
                minItems: 1
                type: array
              transports:
                description: The transports and topics that each get a copy.
                items:
                  maxLength: 100
                  pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                  type: string
                maxItems: 16
                minItems: 1
                type: array
            required:
            - app
            - messages
            - transports
            type: object
          status:
            description: The state that the operator last observed.
            properties:
              observedGeneration:
                type: integer
                description: The generation that the operator last acted on.
              conditions:
                description: The resource's state. When Ready is false, its reason and message say why.
                items:
                  properties:
                    type:
                      description: The condition's type.
                      type: string
                    status:
                      description: Whether the condition is met.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The machine-readable cause.
                      type: string
                    message:
                      default: ''
                      description: The human-readable cause.
                      type: string
                    observedGeneration:
                      type: integer
                      description: The generation that it describes.
                    lastTransitionTime:
                      format: date-time
                      type: string
                      description: When `status` last changed.
                  required:
                  - type
                  - status
                  - reason
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              unmatched:
                items:
                  properties:
                    message:
                      description: The entry of `spec.messages`.
                      type: string
                    nearest:
                      type: string
                      description: The known message with the most similar name.
                  required:
                  - message
                  type: object
                type: array
                description: Entries that match no message that the workers know, as last reported by one.
            type: object
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: failedmessages.stampbus.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: stampbus.io
  scope: Namespaced
  names:
    kind: FailedMessage
    plural: failedmessages
    singular: failedmessage
    shortNames:
    - fm
    categories:
    - stampbus
  versions:
  - name: v1alpha1
    served: true
    storage: true
    selectableFields:
    - jsonPath: .spec.app
    - jsonPath: .spec.transport
    - jsonPath: .spec.type
    - jsonPath: .spec.errorClass
    additionalPrinterColumns:
    - name: Type
      type: string
      jsonPath: .spec.type
      priority: 0
    - name: Transport
      type: string
      jsonPath: .spec.transport
      priority: 0
    - name: Error
      type: string
      jsonPath: .spec.error
      priority: 0
    - name: Attempts
      type: integer
      jsonPath: .spec.attempts
      priority: 0
    - name: Age
      type: date
      jsonPath: .spec.failedAt
      priority: 0
    - name: App
      type: string
      jsonPath: .spec.app
      priority: 1
    - name: Blocked-key
      type: string
      jsonPath: .spec.blockedKey
      priority: 1
    - name: Correlation
      type: string
      jsonPath: .spec.correlationId
      priority: 1
    - name: Trace
      type: string
      jsonPath: .spec.traceId
      priority: 1
    schema:
      openAPIV3Schema:
        description: A view of one failure. Annotate it with stampbus.io/action=retry or discard. Deleting it deletes no message.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 253
          spec:
            description: The desired state of the FailedMessage.
            properties:
              app:
                description: The MessageApp that it belongs to.
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
              id:
                description: The failure's id, as `stampbus failed` shows it. It is also the name of the resource.
                type: string
              type:
                description: The message's type.
                type: string
              transport:
                description: The transport on which it failed, and to which a retry sends it.
                type: string
              failureTransport:
                description: The transport that holds it.
                type: string
              errorClass:
                description: The class of the last exception.
                type: string
              error:
                description: The last exception, in a line.
                type: string
              attempts:
                description: The number of attempts.
                type: integer
              failedAt:
                description: When the last attempt failed.
                format: date-time
                type: string
              correlationId:
                type: string
                description: The id that it shares with the messages and log lines of the same request.
              traceId:
                type: string
                description: The trace in which it failed.
              blockedKey:
                type: string
                description: The ordering key that waits until this failure is retried or discarded.
              traceback:
                type: string
                description: The end of the last traceback.
              payload:
                type: string
                description: The start of its body, if the app sets failedMessages.includePayload.
            required:
            - app
            - id
            - type
            - transport
            - failureTransport
            - errorClass
            - error
            - attempts
            - failedAt
            type: object
            x-kubernetes-validations:
            - message: cannot be changed; create another resource
              rule: self == oldSelf
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: failedmessageretries.stampbus.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: stampbus.io
  scope: Namespaced
  names:
    kind: FailedMessageRetry
    plural: failedmessageretries
    singular: failedmessageretry
    shortNames:
    - fmr
    categories:
    - stampbus
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    selectableFields:
    - jsonPath: .spec.app
    additionalPrinterColumns:
    - name: App
      type: string
      jsonPath: .spec.app
      priority: 0
    - name: Action
      type: string
      jsonPath: .spec.action
      priority: 0
    - name: Dry-run
      type: boolean
      jsonPath: .spec.dryRun
      priority: 0
    - name: Phase
      type: string
      jsonPath: .status.phase
      priority: 0
    - name: Matched
      type: integer
      jsonPath: .status.matched
      priority: 0
    - name: Processed
      type: integer
      jsonPath: .status.processed
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Retries or discards, once, all the failures that match a filter, with or without a FailedMessage resource.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 253
          spec:
            description: The desired state of the FailedMessageRetry.
            properties:
              app:
                description: The MessageApp whose failures are selected, in this namespace.
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
              action:
                default: retry
                description: Whether to send them back or delete them permanently.
                enum:
                - retry
                - discard
                type: string
              filter:
                properties:
                  type:
                    maxLength: 300
                    minLength: 1
                    type: string
                    description: The message's type, as in `stampbus failed retry --type`.
                  error:
                    maxLength: 300
                    minLength: 1
                    type: string
                    description: Text in the exception's class or message, as in `stampbus failed retry --error`.
                  transport:
                    maxLength: 100
                    pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                    type: string
                    description: The transport on which they failed.
                  since:
                    format: date-time
                    type: string
                    description: The earliest time of failure.
                  until:
                    format: date-time
                    type: string
                    description: The latest time of failure. Failures newer than this resource are never selected.
                type: object
                default: {}
                description: Which failures to select. By default, all.
              to:
                maxLength: 100
                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                type: string
                description: Where to send them. By default, the transport on which each failed.
              rate:
                minimum: 0.1
                type: number
                description: The maximum number of messages per second. By default there is no limit.
              dryRun:
                default: false
                description: Only count them.
                type: boolean
            required:
            - app
            type: object
            x-kubernetes-validations:
            - message: cannot be changed; create another resource
              rule: self == oldSelf
            - message: 'to needs action: retry'
              rule: self.action == 'retry' || !has(self.to)
          status:
            description: The state that the operator last observed.
            properties:
              observedGeneration:
                type: integer
                description: The generation that the operator last acted on.
              conditions:
                description: The resource's state. When Ready is false, its reason and message say why.
                items:
                  properties:
                    type:
                      description: The condition's type.
                      type: string
                    status:
                      description: Whether the condition is met.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The machine-readable cause.
                      type: string
                    message:
                      default: ''
                      description: The human-readable cause.
                      type: string
                    observedGeneration:
                      type: integer
                      description: The generation that it describes.
                    lastTransitionTime:
                      format: date-time
                      type: string
                      description: When `status` last changed.
                  required:
                  - type
                  - status
                  - reason
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              phase:
                enum:
                - Pending
                - Running
                - Succeeded
                - Failed
                type: string
                description: The job's phase. Succeeded means that the messages were sent back or discarded, not that they
                  were handled.
              matched:
                type: integer
                description: How many failures the filter matched.
              processed:
                type: integer
                description: How many have been sent back or discarded.
            type: object
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: messagetopics.stampbus.io
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: stampbus.io
  scope: Namespaced
  names:
    kind: MessageTopic
    plural: messagetopics
    singular: messagetopic
    shortNames:
    - mtopic
    categories:
    - stampbus
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    selectableFields:
    - jsonPath: .spec.app
    additionalPrinterColumns:
    - name: App
      type: string
      jsonPath: .spec.app
      priority: 0
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 0
    - name: Topic
      type: string
      jsonPath: .status.topic
      priority: 0
    - name: Subscribers
      type: integer
      jsonPath: .status.subscribers
      priority: 0
    - name: Unmatched
      type: integer
      jsonPath: .status.unmatched
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Queues
      type: string
      jsonPath: .status.queues
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: A destination for routes. A message is copied to every transport, of any app, that subscribes to its
          name.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
                maxLength: 63
          spec:
            description: The desired state of the MessageTopic.
            properties:
              app:
                description: The MessageApp that it belongs to, in this namespace.
                maxLength: 63
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: cannot be changed; create another resource
                  rule: self == oldSelf
              name:
                maxLength: 100
                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                type: string
                description: The name that routes and code use for it. By default, the resource's name.
              dsn:
                maxLength: 2000
                type: string
                x-kubernetes-validations:
                - message: must start with sync://, or with the scheme of a network broker, such as redis://
                  rule: self.matches('^[a-z][a-z0-9+-]*://') && !self.matches('^(sqlite|in-memory|doctrine)[:+]')
                - message: put credentials in a Secret, named by dsnFrom, and options in options
                  rule: '!self.matches(''[@?]'')'
                description: The address of a broker that needs no credentials.
              dsnFrom:
                properties:
                  secretKeyRef:
                    properties:
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      key:
                        description: The key within it.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                    required: &id001
                    - name
                    - key
                    type: object
                    description: A key of a Secret in this namespace.
                required: &id002
                - secretKeyRef
                type: object
                description: The Secret that holds the broker's address and credentials.
              caFrom:
                properties:
                  secretKeyRef:
                    properties:
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      key:
                        description: The key within it.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                    required: *id001
                    type: object
                    description: A key of a Secret in this namespace.
                required: *id002
                type: object
                description: The certificates, in PEM, of a private CA that signed the broker's certificate.
              options:
                description: The topic's options, as in stampbus.yaml. `topic_name` is <namespace>.<name> by default.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              serializer:
                maxLength: 200
                minLength: 1
                type: string
                description: 'The wire format, which subscribers must share: native (the default), or an installed serializer.'
              claimCheck:
                properties:
                  url:
                    description: 'Where large bodies are stored: s3://BUCKET/PREFIX, or file:///DIRECTORY on a volume that
                      all pods mount.'
                    maxLength: 2000
                    pattern: ^(file:///|s3://)[^@?]+$
                    type: string
                  threshold:
                    maxLength: 20
                    pattern: ^[1-9][0-9]*[KMG]$
                    type: string
                    description: A larger body travels as a reference. By default, 256K.
                  maxSize:
                    maxLength: 20
                    pattern: ^[1-9][0-9]*[KMG]$
                    type: string
                    description: The largest body. By default, 128M.
                  options:
                    type: object
                    description: Arguments of s3fs, such as endpoint_url. Credentials go in the pods' environment.
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - url
                type: object
                description: Where its large message bodies are stored.
              outbox:
                maxLength: 100
                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                type: string
                description: A PostgreSQL transport that takes its messages first, within the sender's transaction.
              store:
                maxLength: 100
                pattern: ^[A-Za-z0-9][-A-Za-z0-9_.]*$
                type: string
                description: On RabbitMQ, the Redis or PostgreSQL transport that keeps its subscriptions.
            required:
            - app
            type: object
            x-kubernetes-validations:
            - message: give dsn or dsnFrom
              rule: has(self.dsn) != has(self.dsnFrom)
          status:
            description: The state that the operator last observed.
            properties:
              observedGeneration:
                type: integer
                description: The generation that the operator last acted on.
              conditions:
                description: The resource's state. When Ready is false, its reason and message say why.
                items:
                  properties:
                    type:
                      description: The condition's type.
                      type: string
                    status:
                      description: Whether the condition is met.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The machine-readable cause.
                      type: string
                    message:
                      default: ''
                      description: The human-readable cause.
                      type: string
                    observedGeneration:
                      type: integer
                      description: The generation that it describes.
                    lastTransitionTime:
                      format: date-time
                      type: string
                      description: When `status` last changed.
                  required:
                  - type
                  - status
                  - reason
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              topic:
                type: string
                description: The `topic_name`, which identifies the topic across apps.
              subscribers:
                type: integer
                description: The number of subscribed queues, of all apps.
              queues:
                items:
                  type: string
                type: array
                description: The names of the first 100 subscribed queues.
              unmatched:
                type: integer
                description: How many publications matched no subscription, and so reached no queue.
            type: object
