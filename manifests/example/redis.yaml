# A Redis for the example. In production, use one that you operate, with a password and a persistent volume.
apiVersion: v1
kind: Secret
metadata:
  name: brokers
stringData:
  dsn: redis://redis:6379
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: {app.kubernetes.io/name: redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: redis
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: redis}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:8
          args: [redis-server, --appendonly, "yes", --protected-mode, "no"]
          readinessProbe:
            tcpSocket: {port: 6379}
            periodSeconds: 2
          volumeMounts:
            - {name: data, mountPath: /data}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        # It survives a Redis crash, but not the deletion of the pod.
        - {name: data, emptyDir: {}}
