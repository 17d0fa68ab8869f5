{{/* The config as JSON: the chart's defaults under what the values give. */}}
{{- define "kvcached.settings" -}}
{{- $kv := dict
  "listen" "0.0.0.0:7090"
  "quic_listen" "0.0.0.0:7091"
  "admin_listen" "0.0.0.0:9091"
  "uds" "/run/cognitora/kv.sock"
  "ssd_dir" "/var/lib/cognitora/kv/ssd"
  "index_dir" "/var/lib/cognitora/kv/index"
  "ram_gib" 4
  "ram_path" (ternary "" "/arena/arena" (empty .Values.arenaDir))
  "transport" (ternary "quic" "rdma" (empty .Values.rdma.resource)) -}}
{{- $security := dict -}}
{{- if .Values.tlsSecret -}}
{{- $security = dict
  "require_mtls" true
  "ca_file" "/tls/ca.crt"
  "cert_file" "/tls/tls.crt"
  "key_file" "/tls/tls.key" -}}
{{- end -}}
{{- $config := dict "kv" $kv "cluster" dict "security" $security -}}
{{- range $table, $given := .Values.config -}}
{{- range $key, $value := $given -}}
{{- $_ := set (get $config $table) $key $value -}}
{{- end -}}
{{- end -}}
{{- if and .Values.tlsSecret (not $config.security.require_mtls) -}}
{{- fail "tlsSecret turns mTLS on, and config.security.require_mtls turns it off: remove one" -}}
{{- end -}}
{{- if .Values.joinPeers -}}
{{- $service := printf "%s.%s.svc.%s.:%s"
  (include "kvcached.serviceName" .)
  .Release.Namespace
  (trimSuffix "." .Values.clusterDomain)
  (include "kvcached.port" $kv.quic_listen) -}}
{{- $_ := set $config.cluster "peers" (append ($config.cluster.peers | default list) $service) -}}
{{- end -}}
{{- toJson $config -}}
{{- end -}}

{{- define "kvcached.config" -}}
{{- range $table, $keys := include "kvcached.settings" . | fromJson -}}
[{{ $table }}]
{{ range $key, $value := $keys -}}
{{- /* `--set` gives a fraction as text. */ -}}
{{- if regexMatch "_gib$|_watermark$" $key }}{{ $value = float64 $value }}{{ end -}}
{{ $key }} = {{ include "kvcached.toml" $value }}
{{ end -}}
{{- end -}}
{{- end -}}

{{/* One TOML value. Helm's own toToml would write the number 3 as 3.0. */}}
{{- define "kvcached.toml" -}}
{{- if kindIs "map" . -}}
{{- $items := list -}}
{{- range $key, $value := . -}}
{{- if not (kindIs "invalid" $value) -}}
{{- $items = append $items (printf "%s = %s" (toJson $key) (include "kvcached.toml" $value)) -}}
{{- end -}}
{{- end -}}
{{ printf "{%s}" (join ", " $items) }}
{{- else if kindIs "slice" . -}}
{{- $items := list -}}
{{- range . }}{{ $items = append $items (include "kvcached.toml" .) }}{{ end -}}
[{{ join ", " $items }}]
{{- else -}}
{{ toJson . }}
{{- end -}}
{{- end -}}
