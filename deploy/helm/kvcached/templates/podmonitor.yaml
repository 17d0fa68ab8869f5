{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "kvcached.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "kvcached.labels" . | fromYaml) .Values.podMonitor.labels | toJson }}
spec:
  # The alert rules expect the job "kvcached".
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "kvcached.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
      interval: {{ .Values.podMonitor.interval | quote }}
      relabelings:
        # A pod's address changes at every restart, and its node's name does not.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
{{- end }}
