# The shop's front end: an ordinary Deployment that dispatches. The operator injects the configuration.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop-web
  labels: {stampbus.io/app: shop}
  annotations: {stampbus.io/inject: web}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: shop-web}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shop-web
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: web
          image: stampbus-example:dev
          args: [uvicorn, "shop.web:api", --host=0.0.0.0, --port=8000]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: shop-web
spec:
  selector: {app.kubernetes.io/name: shop-web}
  ports:
    - {name: http, port: 80, targetPort: http}
