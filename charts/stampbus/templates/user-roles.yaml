{{- if .Values.rbac.userRoles }}
{{- range $role := list "viewer" "retrier" "editor" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $.Release.Name }}-{{ $role }}
  labels:
    {{- include "stampbus.labels" $ | nindent 4 }}
    {{- if eq $role "editor" }}
    # Writing a MessageApp amounts to creating a Deployment, which holders of `edit` may do already.
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    {{- end }}
  annotations: {{ include "stampbus.annotations" $ }}
rules:
  - apiGroups: [stampbus.io]
    resources: [messageapps, messagetransports, messagetopics, messageroutes, failedmessages, failedmessageretries]
    verbs: [get, list, watch]
  {{- if ne $role "viewer" }}
  - apiGroups: [stampbus.io]
    resources: [failedmessages]
    verbs: [patch]
  - apiGroups: [stampbus.io]
    resources: [failedmessageretries]
    verbs: [create, patch, delete]
  {{- end }}
  {{- if eq $role "editor" }}
  - apiGroups: [stampbus.io]
    resources: [messageapps, messagetransports, messagetopics, messageroutes]
    verbs: [create, update, patch, delete]
  {{- end }}
{{- end }}
{{- end }}
