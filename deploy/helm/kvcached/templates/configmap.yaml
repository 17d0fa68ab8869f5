apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kvcached.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kvcached.labels" . | nindent 4 }}
data:
  cognitora.toml: | {{- include "kvcached.config" . | trim | nindent 4 }}
