# One GPU. There is no second one for a new replica to start on, so updates interrupt the service.
image:
  tag: 0.2.0-cuda
settings:
  model: GSAI-ML/LLaDA-8B-Instruct
  startup_seconds: 300
workers:
  main: {gpus: 1, cpus: 6, memory: 64Gi, minPods: 1, maxPods: 1}
cache:
  size: 100Gi
  accessMode: ReadWriteOnce
upgrade: {strategy: None, surgePercent: 0}
