{{- with .Values.metrics.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "stampbus.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (include "stampbus.labels" $ | fromYaml) .labels | toYaml | nindent 4 }}
  annotations: {{ include "stampbus.annotations" $ }}
spec:
  selector:
    matchLabels: {{- include "stampbus.selector" $ | nindent 6 }}
  podMetricsEndpoints:
    # A series' `namespace` is that of the transport, not the operator's.
    - {port: status, interval: {{ .interval }}, honorLabels: true}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $.Release.Name }}-consumers
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (include "stampbus.labels" $ | fromYaml) .labels | toYaml | nindent 4 }}
  annotations: {{ include "stampbus.annotations" $ }}
spec:
  namespaceSelector: {{ ternary (dict "any" true) (dict "matchNames" $.Values.namespaces) (empty $.Values.namespaces) | toJson }}
  selector:
    matchExpressions:
      - {key: stampbus.io/consumer, operator: Exists}
  podMetricsEndpoints:
    - port: status
      interval: {{ .interval }}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_stampbus_io_app], targetLabel: app}
{{- end }}
{{- end }}
