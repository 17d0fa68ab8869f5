# Build it from deploy/Containerfile and push it to a registry that your nodes can reach.
image: kvcached:0.4.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The config file. The chart sets the paths, the ports and the node id itself.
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

# A secret with ca.crt, tls.crt and tls.key, as cert-manager writes it. Naming one turns mTLS on.
tlsSecret: ""

# Folders on each node. Engine pods mount socketDir and join this group.
group: 7090
socketDir: /run/cognitora
dataDir: /var/lib/cognitora/kv
# On tmpfs, so that RAM stays warm across restarts and upgrades; "" for a cold start each time.
arenaDir: /dev/shm/kvcached

# Container runtimes' default profiles refuse io_uring, and the daemon then uses threads.
seccompProfile:
  type: RuntimeDefault

# The memory request defaults to ram_gib plus 1 GiB.
resources: {}
nodeSelector: {}
tolerations: []
priorityClassName: ""
