{{- with .Values.metrics.alerts }}
{{- if .enabled }}
{{- $queue := "{{ $labels.namespace }}/{{ $labels.app }}/{{ $labels.transport }}" }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "stampbus.name" $ }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- merge (include "stampbus.labels" $ | fromYaml) .labels | toYaml | nindent 4 }}
  annotations: {{ include "stampbus.annotations" $ }}
spec:
  groups:
    - name: stampbus
      rules:
        - alert: StampbusMessagesFailed
          expr: max by (namespace, app, transport) (stampbus_failed_messages) > 0
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: Messages of {{ $queue }} have exhausted their retries.
            description: Run kubectl get failedmessages -n {{ "{{ $labels.namespace }}" }}
        - alert: StampbusQueueStale
          expr: max by (namespace, app, transport) (stampbus_queue_oldest_message_age_seconds) > {{ int .staleSeconds }}
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: A message of {{ $queue }} has waited {{ "{{ $value | humanizeDuration }}" }}.
            description: Run kubectl describe messagetransports -n {{ "{{ $labels.namespace }}" }}
        - alert: StampbusBrokerUnreachable
          expr: max by (namespace, app, transport) (stampbus_broker_up) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: The queue {{ $queue }} cannot be read, so its scaling and failure actions are suspended.
            description: Run kubectl describe messagetransports -n {{ "{{ $labels.namespace }}" }}
        - alert: StampbusTransportDegraded
          expr: max by (namespace, app, transport) (stampbus_transport_degraded) == 1
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: Most attempts of {{ $queue }} fail, or its circuit breaker is open.
            description: Run kubectl describe messagetransports -n {{ "{{ $labels.namespace }}" }}
        # The other alerts depend on the operator's metrics, so they cannot fire without it.
        - alert: StampbusOperatorDown
          {{- /* The Prometheus Operator names a job after its PodMonitor. That distinguishes two releases. */}}
          {{- $job := printf "{job=\"%s/%s\"}" $.Release.Namespace (include "stampbus.name" $) }}
          expr: absent(stampbus_operator_leader{{ ternary $job "" $.Values.metrics.podMonitor.enabled }} == 1)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: No stampbus operator is the leader, or the leader is not scraped, so no consumer may be starting and no other alert fires.
            description: Run kubectl describe deployment {{ include "stampbus.name" $ }} -n {{ $.Release.Namespace }}
{{- end }}
{{- end }}
