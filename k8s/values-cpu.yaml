# A trial of mercury-mini that fits 4 cores and 10 GiB, on a cluster with no GPU and no shared storage.
settings:
  gateways: 1
head: {cpus: 0.5, memory: 3Gi}
gateway: {cpus: 0.5, memory: 2Gi}
workers:
  main: {cpus: 2, memory: 3Gi, minPods: 1, maxPods: 1}
upgrade: {strategy: None, surgePercent: 0}
disruptionBudgets: false
