{{- /* Helm never upgrades what is in crds/, so these are templates, marked to be kept on uninstall. */}}
{{- if .Values.crds.install }}
{{ .Files.Get "files/crds.yaml" }}
{{- end }}
