# Values that KubeRay would write back differently, and variables whose names the chart uses too.
head: {cpus: 0.25, memory: 4096Mi, nodeSelector: {}, tolerations: [], priorityClassName: ""}
gateway: {cpus: 1.5, memory: 2.5Gi, affinity: {nodeAffinity: {}}}
workers:
  main:
    gpus: 0
    memory: 5000M
    minPods: 0
    tolerations: [{key: spot, operator: Equal, value: "", effect: NoExecute, tolerationSeconds: 0}]
  spare: {cpus: 1000, memory: 0.5Ti, minPods: 0, maxPods: 1, annotations: {}}
idleSeconds: 0
settings: {drain_seconds: 0}
batch: {input: /in.csv, output: /out.csv, args: [], retries: 0}
env:
  - {name: EMPTY, value: ""}
  - {name: XDG_CACHE_HOME, value: /data}
  - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
  - {name: LIMIT, valueFrom: {resourceFieldRef: {resource: limits.memory}}}
envFrom: [{prefix: "", configMapRef: {name: more, optional: false}}]
volumes:
  - {name: data, emptyDir: {medium: "", sizeLimit: 0.5Gi}}
  - {name: words, configMap: {name: words, items: []}}
volumeMounts: [{name: data, mountPath: /data, readOnly: false, subPath: ""}]
