{{- $kv := (include "kvcached.settings" . | fromJson).kv -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kvcached.serviceName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kvcached.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A daemon calls its peers before it is ready, and they admit only addresses that are listed.
  publishNotReadyAddresses: true
  selector: {{- include "kvcached.selector" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ include "kvcached.port" $kv.listen }}}
    - name: peers
      port: {{ include "kvcached.port" $kv.quic_listen }}
      protocol: {{ include "kvcached.peerProtocol" $kv }}
