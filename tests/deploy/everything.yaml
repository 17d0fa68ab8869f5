# The chart's values, with as many changed as go together.
image: registry.example/kvcached:0.4.0
imagePullSecrets: [{name: registry}]
config:
  kv:
    ram_gib: 0.5
    ssd_dir: /drives/a/ssd
    evict_interval_ms: 86400000
    quic_listen: "[::]:7191"
    admin_listen: 0.0.0.0:9191
    plugins: {rdma: {gid_index: 3, device: mlx5_0}}
  cluster: {name: "a \"name\" <&> é", peers: ["elsewhere:7191"]}
  security: {allow: [10.0.0.0/8, 192.0.2.7, "fd00::7"]}
clusterDomain: example.internal
tlsSecret: certificates
rdma: {resource: rdma/shared, count: 2}
networkPolicy:
  enabled: true
  grpcFrom: [{podSelector: {matchLabels: {app: router}}}]
tolerations: [{key: dedicated, operator: Exists}]
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: no-cache, operator: DoesNotExist}]}]
resources: {limits: {cpu: 4}}
updateStrategy: {rollingUpdate: {maxUnavailable: 10%}}
podSecurityContext: {supplementalGroups: [44]}
securityContext: {readOnlyRootFilesystem: false}
extraEnv: [{name: KVCACHED_LOG, value: debug}]
extraEnvFrom: [{secretRef: {name: credentials}}]
extraVolumes:
  - {name: drive, hostPath: {path: /mnt/a}}
  - {name: etcd, secret: {secretName: etcd}}
extraVolumeMounts:
  - {name: drive, mountPath: /drives/a}
  - {name: etcd, mountPath: /etcd, readOnly: true}
commonLabels: {team: inference}
podLabels: {tier: cache}
podAnnotations: {k8s.v1.cni.cncf.io/networks: fabric}
