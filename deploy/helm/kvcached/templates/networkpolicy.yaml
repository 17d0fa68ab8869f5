{{- if .Values.networkPolicy.enabled -}}
{{- if .Values.hostNetwork -}}
{{- fail "a NetworkPolicy does not cover pods with hostNetwork: turn one of them off" -}}
{{- end -}}
{{- $config := include "kvcached.settings" . | fromJson -}}
{{- $members := list (dict "podSelector" (dict "matchLabels" (include "kvcached.selector" . | fromYaml))) -}}
{{- range $config.security.allow -}}
{{- $length := contains "/" . | ternary "" (contains ":" . | ternary "/128" "/32") -}}
{{- $members = append $members (dict "ipBlock" (dict "cidr" (print . $length))) -}}
{{- end -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "kvcached.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kvcached.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "kvcached.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson $members }}
      ports:
        - port: {{ include "kvcached.port" $config.kv.quic_listen }}
          protocol: {{ include "kvcached.peerProtocol" $config.kv }}
    - from: {{ concat $members (.Values.networkPolicy.grpcFrom | default list) | toJson }}
      ports:
        - port: {{ include "kvcached.port" $config.kv.listen }}
    {{- /* An empty `from` would admit everybody. */}}
    {{- with .Values.networkPolicy.metricsFrom }}
    - from: {{ toJson . }}
      ports:
        - port: {{ include "kvcached.port" $config.kv.admin_listen }}
    {{- end }}
{{- end }}
