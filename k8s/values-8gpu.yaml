# One to four nodes of eight GPUs, with two GPUs for each replica.
image:
  tag: 0.2.0-cuda
settings:
  model: inclusionAI/LLaDA2.0-mini
  tensor_parallel_size: 2
  min_replicas: 4
  gateways: 3
  startup_seconds: 420
head: {cpus: 2, memory: 8Gi}
gateway: {cpus: 2, memory: 4Gi}
workers:
  main: {gpus: 8, cpus: 64, memory: 512Gi, minPods: 1, maxPods: 4}
# So that nodes share one download, give a storage class that offers ReadWriteMany:
# cache: {size: 500Gi, storageClass: NAME}
