{{- if and (ne (toString (.Values.podDisruptionBudget).enabled) "false") (gt (include "stampbus.replicas" . | int) 1) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "stampbus.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stampbus.labels" . | nindent 4 }}
  annotations: {{ include "stampbus.annotations" . }}
spec:
  maxUnavailable: {{ (.Values.podDisruptionBudget).maxUnavailable | default 1 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "stampbus.selector" . | nindent 6 }}
{{- end }}
