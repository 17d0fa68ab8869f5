{{- /*
The warm arena must outlive the daemon's pod, but not the release. An upgrade starts a node's new
janitor before it stops the old one, so only a janitor that stops alone removes the arena.
*/ -}}
{{- $kv := (include "kvcached.settings" . | fromJson).kv -}}
{{- if include "kvcached.hasJanitor" . -}}
{{- $selector := dict "app.kubernetes.io/name" "kvcached-janitor" "app.kubernetes.io/instance" .Release.Name -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ print (include "kvcached.name" .) "-janitor" | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (deepCopy $selector) .Values.commonLabels | toJson }}
spec:
  selector:
    matchLabels: {{ toJson $selector }}
  minReadySeconds: 5
  updateStrategy:
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  template:
    metadata:
      labels: {{ merge (deepCopy $selector) .Values.podLabels .Values.commonLabels | toJson }}
    spec:
      {{- include "kvcached.placement" . | nindent 6 }}
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      securityContext: {{ mergeOverwrite (dict "seccompProfile" (dict "type" "RuntimeDefault")) (deepCopy (.Values.podSecurityContext | default dict)) | toJson }}
      containers:
        - name: janitor
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          {{- /* Kubernetes expands $(...) in a command, and reads $$ as $. */}}
          command: {{ list "sh" "-c" (.Files.Get "files/janitor.sh" | replace "$" "$$") "janitor" $kv.ram_path | toJson }}
          resources:
            requests: {cpu: 1m, memory: 16Mi}
            limits: {cpu: 100m, memory: 64Mi}
          securityContext:
            runAsUser: {{ dig "runAsUser" 7090 (.Values.securityContext | default dict) | int }}
            runAsGroup: {{ int .Values.group }}
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: arena, mountPath: /arena}
      volumes:
        - name: arena
          hostPath: {path: {{ .Values.arenaDir | quote }}, type: DirectoryOrCreate}
{{- end }}
