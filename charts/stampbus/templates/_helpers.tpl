{{- /* `helm upgrade --reuse-values` supplies no defaults for newer values, so the templates allow them to be absent. */}}

{{- define "stampbus.name" -}}
{{ .Values.fullnameOverride | default (printf "%s-%s" .Release.Name (.Values.nameOverride | default "operator")) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "stampbus.serviceAccount" -}}
{{ (.Values.serviceAccount).name | default (include "stampbus.name" .) }}
{{- end }}

{{- define "stampbus.replicas" -}}
{{ hasKey .Values "replicaCount" | ternary .Values.replicaCount 2 | int }}
{{- end }}

{{- define "stampbus.selector" -}}
app.kubernetes.io/name: {{ .Values.nameOverride | default "stampbus-operator" | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "stampbus.labels" -}}
{{- $standard := dict "app.kubernetes.io/version" .Chart.AppVersion "app.kubernetes.io/managed-by" .Release.Service -}}
{{ merge (include "stampbus.selector" . | fromYaml) $standard (.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{- define "stampbus.annotations" -}}
{{ .Values.commonAnnotations | default dict | toJson }}
{{- end }}
