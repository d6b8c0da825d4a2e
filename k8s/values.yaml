# docs/kubernetes.md explains the choices. These defaults serve mercury-mini on CPUs.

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

# The head, the gateways and each group of workers also take nodeSelector, tolerations, affinity,
# priorityClassName and annotations.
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
    memory: 4Gi
    minPods: 1
    maxPods: 4
idleSeconds: 120  # A pod with no replica is removed after this long.

# Downloads and built plans. With neither size nor existingClaim, each pod fetches and builds for itself.
cache:
  size: ""
  existingClaim: ""
  storageClass: ""
  accessMode: ReadWriteMany
  build: true  # A Job fills the volume at each install and upgrade.
  target: ""   # With a GPU architecture such as sm90, that Job compiles for TensorRT without taking a GPU.

upgrade:
  strategy: NewCluster  # Or Incremental, or None.
  surgePercent: 25      # Extra replicas during an update. With 0, old ones stop first.
  gatewayClassName: ""  # These three are for Incremental.
  stepPercent: 10
  intervalSeconds: 60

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
