# One holds a Lease and acts. The others are standbys.
replicaCount: 2

image:
  # The Dockerfile's `operator` target.
  repository: stampbus-operator
  # By default, the chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The namespaces to serve. With none, the operator serves all and gets a ClusterRole; with some, a Role in each.
namespaces: []

crds:
  # They are upgraded with the release, and stay when it is uninstalled. Turn this off for a second release.
  install: true

nameOverride: ""
fullnameOverride: ""
# For every object except the CRDs.
commonLabels: {}
commonAnnotations: {}

serviceAccount:
  create: true
  # By default, the Deployment's name.
  name: ""
  annotations: {}

rbac:
  # The operator's own roles and bindings.
  create: true
  # ClusterRoles to bind to users: <release>-viewer, <release>-retrier and <release>-editor.
  userRoles: true

logLevel: info

metrics:
  # Both need the Prometheus Operator's CRDs.
  podMonitor:
    enabled: false
    interval: 30s
    labels: {}
  alerts:
    enabled: false
    labels: {}
    # How long a message may wait before its queue counts as stale.
    staleSeconds: 600

resources:
  requests: {cpu: 100m, memory: 200Mi}
  limits: {memory: 512Mi}

podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}

# Merged over the container's restricted security context.
securityContext: {}

podDisruptionBudget:
  # There is none with one replica.
  enabled: true
  maxUnavailable: 1

# By default, the pods prefer different nodes and zones. A constraint without a labelSelector gets the operator's.
topologySpreadConstraints: []
# By default, RollingUpdate.
strategy: {}

env: []
# Appended to env.
extraEnv: []
extraEnvFrom: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
