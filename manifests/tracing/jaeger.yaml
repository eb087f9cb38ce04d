# A Jaeger for the example, which keeps traces in memory. Apply it in the example's namespace.
apiVersion: v1
kind: Service
metadata:
  name: jaeger
spec:
  selector: {app.kubernetes.io/name: jaeger}
  ports:
    - {name: otlp-http, port: 4318}
    - {name: ui, port: 16686}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jaeger
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: jaeger}
  template:
    metadata:
      labels: {app.kubernetes.io/name: jaeger}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: jaeger
          image: jaegertracing/jaeger:2.8.0
          readinessProbe:
            httpGet: {path: /, port: 16686}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
