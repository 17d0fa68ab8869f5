# vLLM beside the chart's daemon, with the chart's default socketDir and group.
# Build the image from vllm.Containerfile in this folder.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm}
      annotations:
        # The alert for an engine with no daemon reads vLLM's own metrics.
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      automountServiceAccountToken: false
      # The Service below would set VLLM_PORT, which vLLM takes for a setting.
      enableServiceLinks: false
      securityContext:
        supplementalGroups: [7090]
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
      containers:
        - name: vllm
          image: vllm-kvcached:0.4.0
          command: [vllm, serve, HuggingFaceTB/SmolLM2-135M-Instruct]
          args:
            - --kv-transfer-config
            - >-
              {"kv_connector": "KvcachedConnector", "kv_role": "kv_both",
              "kv_connector_module_path": "kvcached.connectors.vllm"}
          env:
            - {name: KVCACHED_UDS, value: /run/cognitora/kv.sock}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            # The folder and not the socket, which each new daemon makes anew.
            - {name: kvcached, mountPath: /run/cognitora}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: kvcached
          hostPath: {path: /run/cognitora, type: DirectoryOrCreate}
        # For vLLM's own processes. The cache's RAM comes through the socket.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app.kubernetes.io/name: vllm}
  ports:
    - {name: http, port: 8000}
