settings:
  models:
    - {model: mercury-mini, backend: onnxruntime, max_replicas: 2}
    - {model: /models/support, served_model_name: support, min_replicas: 0}
  otlp_endpoint: http://collector:4318
image: {pullSecrets: [pull]}
secrets: {keys: keys, hubToken: hub, batchStore: database, rayToken: ray}
gateway:
  nodeSelector: {pool: small}
  annotations: {team: support}
workers:
  main: {gpus: 4, minPods: 2, tolerations: [{key: spot, operator: Exists}], runtimeClassName: nvidia}
  spare: {gpus: 1, cpus: 4, memory: 1.5Gi, minPods: 0, maxPods: 2}
cache: {size: 1Ti, storageClass: shared, buildOnGpu: true}
upgrade: {initialReplicas: 2}
redis: {address: "redis:6379", passwordSecret: redis}
networkPolicy:
  clients: [{namespaceSelector: {matchLabels: {team: support}}}]
ingress: {enabled: true, host: llm.example.com, className: nginx, tlsSecret: tls, playground: true}
env: [{name: OTEL_TRACES_SAMPLER, value: always_on}]
envFrom: [{secretRef: {name: cloud}}]
volumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
volumeMounts: [{name: models, mountPath: /models}]
