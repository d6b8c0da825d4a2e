# docs/kubernetes.md explains the choices. These defaults serve mercury-mini on CPUs.

# rayservice needs KubeRay. standalone is a plain Deployment, with one replica in each pod.
mode: rayservice

# Built from cluster/Dockerfile. The tag defaults to the chart's appVersion.
image:
  repository: mercury-serve
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# The service's own settings, as in docs/configuration.md.
settings:
  gateways: 2
  startup_seconds: 180
  log_format: json
  log_file: /proc/1/fd/1  # Ray keeps its workers' output in files, where `kubectl logs` does not look.

# Names of Secrets in the release's namespace.
secrets:
  keys: ""        # Holds `keys.yaml`. Without it or `settings.keys`, the chart makes one key.
  metricsKey: ""  # Holds `key`, with which Prometheus reads every tenant's metrics. Without it, the chart makes one.
  hubToken: ""    # Holds `token`.
  batchStore: ""  # Holds `url`, of a PostgreSQL database. Without it, /v1/batches is off.
  rayToken: ""    # Holds `auth_token`. Without it, the operator makes one for each cluster.
  tls: ""         # Of type kubernetes.io/tls, for TLS on the API's port. Only in standalone mode.

# The head, the gateways and each group of workers also take nodeSelector, tolerations, affinity,
# priorityClassName, runtimeClassName and annotations.
head:
  cpus: 1
  memory: 4Gi
gateway:
  cpus: 1
  memory: 3Gi

# Groups of pods that hold replicas. A group may also set gpus, and gpuResource (nvidia.com/gpu).
workers:
  main:
    cpus: 2
    memory: 6Gi  # mercury-small needs this much. For mercury-mini, 2Gi is enough.
    minPods: 1
    maxPods: 4
idleSeconds: 120  # A pod with no replica is removed after this long.

# Downloads and built plans. With neither size nor existingClaim, each pod fetches and builds for itself.
cache:
  size: ""
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany  # It needs a storageClass. ReadWriteOnce is for replicas that share one node.
  build: true        # A Job fills a ReadWriteMany volume at each install and upgrade.
  buildOnGpu: false  # That Job takes a replica's GPUs, and compiles. Otherwise it only downloads for them.

upgrade:
  strategy: NewCluster  # Or Incremental. With None, a change to the pods restarts the one cluster.
  surgePercent: 25      # Extra replicas during an update. With 0, old ones stop first.
  initialReplicas: 0    # A new cluster starts this many before it takes traffic. With 0, min_replicas.
  gatewayClassName: ""  # These three are for Incremental.
  stepPercent: 10
  intervalSeconds: 60

# In standalone mode, KEDA scales the pods on mercury_demand.
keda:
  enabled: auto  # true, false, or auto where its CRD exists.
  prometheusUrl: http://prometheus-operated.monitoring:9090

# In standalone mode, for the Gateway API inference extension.
inferencePool:
  endpointPicker: ""  # The name of its Service. Without it, no InferencePool is made.
  port: 9002

# With Redis, the service outlives its head.
redis:
  address: ""
  passwordSecret: ""  # Holds `password`.

disruptionBudgets: true

networkPolicy:
  enabled: true
  clients: []  # NetworkPolicy peers that may call the API. With none, all may.
  operator:
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/component: kuberay-operator}}
  prometheus:
    - namespaceSelector: {}
      podSelector: {matchLabels: {app.kubernetes.io/name: prometheus}}

monitoring:
  monitors: auto  # PodMonitors and alert rules: true, false, or auto where their CRDs exist.
  labels: {}      # Those that your Prometheus selects by.
  dashboard: true

ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: ""
  playground: false
  annotations: {}

# With input and output, a RayJob runs `mercury batch` on a cluster of its own.
batch:
  input: ""
  output: ""
  args: []
  retries: 3
serve: true  # false installs only that job.

# For every pod.
serviceAccountName: ""
env: []
envFrom: []
volumes: []
volumeMounts: []
