# Build it from deploy/Containerfile and push it to a registry that your nodes can reach.
image: kvcached:0.4.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The config file. The chart fills in the paths, ports and peers that you leave out, and gives
# each daemon its node's name as cluster.node_id.
config:
  kv:
    ram_gib: 4
    ssd_gib: 64
    log_format: json
  cluster:
    etcd_endpoints: []
  security:
    # Networks that are admitted without mTLS, beside the cluster's members: your routers'.
    allow: []

# Whether the daemons find each other through the chart's headless Service.
joinPeers: true
clusterDomain: cluster.local

# A Secret with ca.crt, tls.crt and tls.key, as cert-manager writes it. Naming one turns mTLS on.
tlsSecret: ""

rdma:
  # A device plugin's resource, such as rdma/rdma_shared_device_a. Naming one turns RDMA on.
  resource: ""
  count: 1

# Folders on each node. Engine pods mount socketDir and join this group.
group: 7090
socketDir: /run/cognitora
dataDir: /var/lib/cognitora/kv
# On tmpfs, so that RAM stays warm across restarts and upgrades; "" for a cold start each time.
arenaDir: /dev/shm/kvcached

podMonitor:
  # Needs the Prometheus Operator.
  enabled: false
  interval: 30s
  labels: {}

networkPolicy:
  # Lets only the daemons, and config.security.allow, reach the peer port.
  enabled: false
  # NetworkPolicy peers that may call gRPC as well, such as your routers.
  grpcFrom: []
  # Those that may scrape metrics.
  metricsFrom:
    - namespaceSelector: {}

# Taints that are tolerated beside `tolerations`, so that GPU nodes get a daemon.
gpuTaints: [nvidia.com/gpu, amd.com/gpu]
tolerations: []
nodeSelector: {}
affinity: {}
priorityClassName: ""

# With no request or limit for memory, the request is ram_gib plus 1 GiB.
resources: {}
hostNetwork: false
# By default ClusterFirst, or with hostNetwork ClusterFirstWithHostNet.
dnsPolicy: ""
runtimeClassName: ""
serviceAccountName: ""
# How long a daemon that would lose its RAM may hand it to peers or the object tier; 0 for never.
drainSeconds: 60
# By default the drain's time, 20 to 25 more, and one more for each 5 GiB of ram_gib.
terminationGracePeriodSeconds: null
updateStrategy: {}

# Container runtimes' default profiles refuse io_uring, and the daemon then uses threads.
seccompProfile:
  type: RuntimeDefault
# Merged over the chart's own.
podSecurityContext: {}
securityContext: {}

extraEnv: []
extraEnvFrom: []
extraVolumes: []
# One that holds a folder of config.kv, such as a further drive, is handed to the daemon's user.
extraVolumeMounts: []

# In place of the release's name.
fullnameOverride: ""
commonLabels: {}
podLabels: {}
podAnnotations: {}
