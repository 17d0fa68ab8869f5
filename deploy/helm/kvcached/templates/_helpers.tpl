{{- define "kvcached.name" -}}
{{ .Values.fullnameOverride | default .Release.Name }}
{{- end -}}

{{/* A Service's name is stricter than a release's: one DNS label that starts with a letter. */}}
{{- define "kvcached.serviceName" -}}
{{- $name := include "kvcached.name" . | replace "." "-" -}}
{{ regexReplaceAll "^([0-9])" $name "kv-${1}" | trunc 57 | trimSuffix "-" }}-peers
{{- end -}}

{{- define "kvcached.selector" -}}
app.kubernetes.io/name: kvcached
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "kvcached.labels" -}}
{{ merge (include "kvcached.selector" . | fromYaml) .Values.commonLabels | toYaml }}
{{- end -}}

{{/* Where pods run. The janitor must run wherever the daemon does. */}}
{{- define "kvcached.placement" -}}
{{- $tolerations := .Values.tolerations | default list -}}
{{- range .Values.gpuTaints -}}
{{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") -}}
{{- end -}}
tolerations: {{ toJson $tolerations }}
{{- range $key := list "nodeSelector" "affinity" "priorityClassName" "runtimeClassName" "imagePullSecrets" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
automountServiceAccountToken: false
enableServiceLinks: false
{{- end -}}

{{- define "kvcached.port" -}}
{{ splitList ":" . | last }}
{{- end -}}

{{- define "kvcached.peerProtocol" -}}
{{ has (lower .transport) (list "quic" "rdma") | ternary "UDP" "TCP" }}
{{- end -}}

{{- define "kvcached.hasJanitor" -}}
{{- $kv := (include "kvcached.settings" . | fromJson).kv -}}
{{- if and .Values.arenaDir (eq (dir $kv.ram_path) "/arena") }}yes{{ end -}}
{{- end -}}
