{{- $kv := (include "kvcached.settings" . | fromJson).kv -}}
{{- $drainSeconds := int .Values.drainSeconds -}}
{{- $group := int .Values.group -}}
{{- $adminPort := include "kvcached.port" $kv.admin_listen -}}

{{- $probe := dict "port" "admin" -}}
{{- $adminHost := trimSuffix (print ":" $adminPort) $kv.admin_listen | trimAll "[]" -}}
{{- if not (has $adminHost (list "0.0.0.0" "::")) -}}
{{- if not (and .Values.hostNetwork $adminHost) -}}
{{- fail "the kubelet could not reach config.kv.admin_listen for its probes: use 0.0.0.0:PORT or [::]:PORT" -}}
{{- end -}}
{{- $_ := set $probe "host" $adminHost -}}
{{- end -}}

{{- $mounts := list
  (dict "name" "socket" "mountPath" "/run/cognitora")
  (dict "name" "data" "mountPath" "/var/lib/cognitora/kv") -}}
{{- if .Values.arenaDir -}}
{{- $mounts = append $mounts (dict "name" "arena" "mountPath" "/arena") -}}
{{- end -}}
{{- $owned := $mounts -}}
{{- $paths := concat (list $kv.uds $kv.index_dir $kv.ram_path $kv.trace_path)
  (kindIs "slice" $kv.ssd_dir | ternary $kv.ssd_dir (list $kv.ssd_dir)) | compact -}}
{{- range $mount := .Values.extraVolumeMounts -}}
{{- range $paths -}}
{{- if hasPrefix (print (clean $mount.mountPath) "/") (print . "/") -}}
{{- $owned = append $owned $mount | uniq -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- if not (dig "limits" "memory" "" $resources) -}}
{{- $memory := printf "%dGi" (add1 (ceil $kv.ram_gib)) -}}
{{- $resources = merge $resources (dict "requests" (dict "memory" $memory)) -}}
{{- end -}}
{{- with .Values.rdma.resource -}}
{{- $resources = merge $resources (dict "limits" (dict . (int $.Values.rdma.count))) -}}
{{- end -}}

{{- $capabilities := dict "drop" (list "ALL") -}}
{{- /* The daemon's user gets IPC_LOCK from a file in the image, which counts as an escalation. */ -}}
{{- $isRdma := eq (lower $kv.transport) "rdma" -}}
{{- if $isRdma -}}
{{- $_ := set $capabilities "add" (list "IPC_LOCK") -}}
{{- end -}}
{{- $security := dict
  "runAsNonRoot" true
  "runAsUser" 7090
  "runAsGroup" $group
  "allowPrivilegeEscalation" (or $isRdma (dig "privileged" false (.Values.securityContext | default dict)))
  "readOnlyRootFilesystem" true
  "capabilities" $capabilities -}}
{{- $security = mergeOverwrite $security (deepCopy (.Values.securityContext | default dict)) -}}
{{- $podSecurity := dict "fsGroup" $group "seccompProfile" .Values.seccompProfile -}}
{{- $podSecurity = mergeOverwrite $podSecurity (deepCopy (.Values.podSecurityContext | default dict)) -}}

{{- $annotations := dict "checksum/config" (include "kvcached.config" . | sha256sum) -}}
{{- if not .Values.podMonitor.enabled -}}
{{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" $adminPort) -}}
{{- end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "kvcached.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "kvcached.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "kvcached.selector" . | nindent 6 }}
  {{- with .Values.updateStrategy }}
  {{- if not (has (dig "rollingUpdate" "maxSurge" 0 . | toString) (list "0" "0%")) }}
  {{- fail "two daemons cannot share a node's folders: remove updateStrategy.rollingUpdate.maxSurge" }}
  {{- end }}
  updateStrategy: {{ toJson . }}
  {{- end }}
  template:
    metadata:
      labels: {{ merge (include "kvcached.selector" . | fromYaml) .Values.podLabels .Values.commonLabels | toJson }}
      annotations: {{ mergeOverwrite $annotations (.Values.podAnnotations | default dict) | toJson }}
    spec:
      {{- include "kvcached.placement" . | nindent 6 }}
      {{- with .Values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      hostNetwork: {{ .Values.hostNetwork }}
      dnsPolicy: {{ .Values.dnsPolicy | default (ternary "ClusterFirstWithHostNet" "ClusterFirst" .Values.hostNetwork) }}
      {{- $grace := .Values.terminationGracePeriodSeconds }}
      terminationGracePeriodSeconds: {{ kindIs "invalid" $grace | ternary (add 20 $drainSeconds (min 5 $drainSeconds) (div (ceil $kv.ram_gib) 5)) (int $grace) }}
      securityContext: {{ toJson $podSecurity }}
      initContainers:
        # The kubelet makes host folders as root.
        - name: own-folders
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command:
            - chown
            - "{{ int $security.runAsUser }}:{{ $group }}"
            {{- range $owned }}
            - {{ quote .mountPath }}
            {{- end }}
          resources:
            requests: {cpu: 10m, memory: 16Mi}
            limits: {cpu: 100m, memory: 64Mi}
          securityContext:
            runAsUser: 0
            runAsNonRoot: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts: {{ toJson $owned }}
      containers:
        - name: kvcached
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          env:
            {{- $names := list }}
            {{- range .Values.extraEnv }}{{ $names = append $names .name }}{{ end }}
            {{- if not (has "KVCACHED_CLUSTER_NODE_ID" $names) }}
            - name: KVCACHED_CLUSTER_NODE_ID
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          {{- with .Values.extraEnvFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: grpc, containerPort: {{ include "kvcached.port" $kv.listen }}}
            - name: peers
              containerPort: {{ include "kvcached.port" $kv.quic_listen }}
              protocol: {{ include "kvcached.peerProtocol" $kv }}
            - {name: admin, containerPort: {{ $adminPort }}}
          {{- if $drainSeconds }}
          {{- $arena := include "kvcached.hasJanitor" . | empty | ternary "" $kv.ram_path }}
          lifecycle:
            preStop:
              exec:
                command: {{ list "sh" "-c" (.Files.Get "files/pre-stop.sh") "pre-stop" (toString $drainSeconds) $arena | toJson }}
          {{- end }}
          startupProbe:
            httpGet: {{ merge (dict "path" "/readyz") $probe | toJson }}
            periodSeconds: 2
            # Ten minutes, and two seconds to fill or verify each GiB.
            failureThreshold: {{ add 300 (ceil $kv.ram_gib) }}
          readinessProbe:
            httpGet: {{ merge (dict "path" "/readyz") $probe | toJson }}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {{ merge (dict "path" "/healthz") $probe | toJson }}
            timeoutSeconds: 5
          resources: {{ toJson $resources }}
          securityContext: {{ toJson $security }}
          volumeMounts:
            - {name: config, mountPath: /etc/cognitora, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- range concat $mounts (.Values.extraVolumeMounts | default list) }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "kvcached.name" . | quote }}}
        - name: socket
          hostPath: {path: {{ .Values.socketDir | quote }}, type: DirectoryOrCreate}
        - name: data
          hostPath: {path: {{ .Values.dataDir | quote }}, type: DirectoryOrCreate}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        {{- if .Values.arenaDir }}
        - name: arena
          hostPath: {path: {{ .Values.arenaDir | quote }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if .Values.tlsSecret }}
        - name: tls
          secret: {secretName: {{ .Values.tlsSecret | quote }}, defaultMode: 288}  # 0440
        {{- end }}
        {{- range .Values.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
