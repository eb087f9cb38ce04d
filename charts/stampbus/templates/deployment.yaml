apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "stampbus.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "stampbus.labels" . | nindent 4 }}
  annotations: {{ include "stampbus.annotations" $ }}
spec:
  replicas: {{ include "stampbus.replicas" . }}
  {{- $installed := lookup "apps/v1" "Deployment" .Release.Namespace (include "stampbus.name" .) }}
  {{- if and $installed (not (contains "STAMPBUS_OPERATOR_LEASE_NAME" (toJson $installed.spec))) }}
  # The installed operator takes no Lease, so it must stop before this one starts.
  strategy: {type: Recreate}
  {{- else }}
  strategy: {{ .Values.strategy | default (dict "type" "RollingUpdate") | toJson }}
  {{- end }}
  selector:
    matchLabels: {{- include "stampbus.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "stampbus.selector" . | fromYaml) .Values.podLabels (include "stampbus.labels" . | fromYaml) | toYaml | nindent 8 }}
      annotations: {{ merge dict .Values.podAnnotations (.Values.commonAnnotations | default dict) | toJson }}
    spec:
      serviceAccountName: {{ include "stampbus.serviceAccount" . | quote }}
      automountServiceAccountToken: true
      enableServiceLinks: false
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      topologySpreadConstraints:
        {{- $spread := list }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        {{- $spread = append $spread (dict "topologyKey" . "maxSkew" 1 "whenUnsatisfiable" "ScheduleAnyway") }}
        {{- end }}
        {{- range .Values.topologySpreadConstraints | default $spread }}
        - {{ merge dict . (hasKey . "labelSelector" | ternary dict (dict "labelSelector" (dict "matchLabels" (include "stampbus.selector" $ | fromYaml)))) | toJson }}
        {{- end }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      volumes:
        - {name: tmp, emptyDir: {sizeLimit: 64Mi}}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
      containers:
        - name: operator
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
          env:
            - {name: STAMPBUS_LOG_LEVEL, value: {{ .Values.logLevel }}}
            - {name: OTEL_SERVICE_NAME, value: stampbus-operator}
            - {name: STAMPBUS_OPERATOR_LEASE_NAME, value: {{ include "stampbus.name" . | quote }}}
            - {name: STAMPBUS_OPERATOR_LEASE_NAMESPACE, value: {{ quote .Release.Namespace }}}
            - {name: STAMPBUS_OPERATOR_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- range concat (.Values.env | default list) (.Values.extraEnv | default list) }}
            - {{ toJson . }}
            {{- end }}
          envFrom: {{ .Values.extraEnvFrom | default list | toJson }}
          ports:
            - {name: status, containerPort: 9464}
          startupProbe:
            httpGet: {path: /readyz, port: status}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /livez, port: status}
            periodSeconds: 10
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- range .Values.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- $restricted := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
          securityContext: {{ mergeOverwrite $restricted (.Values.securityContext | default dict) | toJson }}
