{{- if ne (toString (.Values.serviceAccount).create) "false" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "stampbus.serviceAccount" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stampbus.labels" . | nindent 4 }}
  annotations: {{ merge dict ((.Values.serviceAccount).annotations | default dict) (.Values.commonAnnotations | default dict) | toJson }}
{{- end }}
{{- if ne (toString .Values.rbac.create) "false" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "stampbus.name" . }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stampbus.labels" . | nindent 4 }}
  annotations: {{ include "stampbus.annotations" . }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "stampbus.name" . | quote }}]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "stampbus.name" . }}-lease
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stampbus.labels" . | nindent 4 }}
  annotations: {{ include "stampbus.annotations" . }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ include "stampbus.name" . }}-lease
subjects:
  - kind: ServiceAccount
    name: {{ include "stampbus.serviceAccount" . | quote }}
    namespace: {{ .Release.Namespace | quote }}
{{- /* The empty name stands for the whole cluster. */}}
{{- range $namespace := .Values.namespaces | default (list "") }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "stampbus.name" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "stampbus.labels" $ | nindent 4 }}
  annotations: {{ include "stampbus.annotations" $ }}
rules:
  - apiGroups: [stampbus.io]
    resources: [messageapps, messagetransports, messagetopics, messageroutes, failedmessageretries]
    verbs: [list, watch]
  - apiGroups: [stampbus.io]
    resources: [messageapps/status, messagetransports/status, messagetopics/status, messageroutes/status, failedmessageretries/status]
    verbs: [patch]
  # Annotations record a bulk action's execution, and keep a pause from being reverted.
  - apiGroups: [stampbus.io]
    resources: [failedmessageretries, messagetransports]
    verbs: [patch]
  - apiGroups: [stampbus.io]
    resources: [failedmessages]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, update]
  # Secrets are read one at a time, by name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create, update]
  # An annotation refreshes a pod's mounted configuration; another sets its deletion cost.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "stampbus.name" $ }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "stampbus.labels" $ | nindent 4 }}
  annotations: {{ include "stampbus.annotations" $ }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "stampbus.name" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "stampbus.serviceAccount" $ | quote }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
