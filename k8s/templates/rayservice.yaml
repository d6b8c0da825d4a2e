{{- define "mercury.headContainer" -}}
ports:
  - {name: gcs-server, containerPort: 6379}
  - {name: dashboard, containerPort: 8265}
  - {name: serve, containerPort: 8000}
{{ include "mercury.probes" "" }}
{{- end }}

{{- define "mercury.gatewayContainer" -}}
ports: [{name: api, containerPort: 8000}]
{{ include "mercury.probes" (include "mercury.proxyProbe" .) }}
{{- end }}

{{- define "mercury.serviceCluster" -}}
{{- $isIncremental := eq .Values.upgrade.strategy "Incremental" }}
{{- $bounds := include "mercury.podBounds" . | fromJson }}
{{- include "mercury.clusterOptions" . }}
{{- with .Values.redis.address }}
gcsFaultToleranceOptions:
  redisAddress: {{ quote . }}
  {{- with $.Values.redis.passwordSecret }}
  redisPassword:
    valueFrom:
      secretKeyRef: {name: {{ quote . }}, key: password}
  {{- end }}
{{- end }}
headGroupSpec:
  rayStartParams:
    {{- include "mercury.startParams" dict | nindent 4 }}
  {{- /* Other weights make a new cluster, since no answer can move between two models. */}}
  template:
    {{- include "mercury.pod" (dict "root" . "role" "head" "pods" .Values.head
      "annotations" (dict "checksum/weights" (include "mercury.weights" . | sha256sum))
      "env" (include "mercury.rayEnv" .) "container" (include "mercury.headContainer" .)) | nindent 4 }}
workerGroupSpecs:
  - groupName: gateway
    replicas: {{ $bounds.gateway.minReplicas }}
    {{- toYaml $bounds.gateway | nindent 4 }}
    rayStartParams:
      {{- include "mercury.startParams" dict | nindent 6 }}
      resources: '"{\"gateway\": 1, \"ledger\": 1}"'
    template:
      {{- include "mercury.pod" (dict "root" . "role" "gateway" "pods" .Values.gateway
        "env" (print (include "mercury.servingEnv" .) "\n" (include "mercury.apiEnv" .))
        "container" (include "mercury.gatewayContainer" .)
        "spec" (print (include "mercury.grace" .) "\n" (include "mercury.spread" .))) | nindent 6 }}
  {{- /* An incremental upgrade's Services are KubeRay's own, and reach every pod that is ready. */}}
  {{- $probes := include "mercury.probes" (ternary (include "mercury.proxyProbe" .) "" $isIncremental) }}
  {{- range $name, $group := .Values.workers }}
  - groupName: {{ quote $name }}
    replicas: {{ $group.minPods }}
    {{- toYaml (get $bounds $name) | nindent 4 }}
    rayStartParams:
      {{- include "mercury.startParams" $group | nindent 6 }}
    template:
      {{- include "mercury.pod" (dict "root" $ "role" "worker" "pods" $group
        "env" (include "mercury.servingEnv" $) "container" $probes "spec" (include "mercury.grace" $)) | nindent 6 }}
  {{- end }}
{{- end }}

{{- if and .Values.serve (eq .Values.mode "rayservice") }}
{{- $upgrade := .Values.upgrade }}
{{- $isIncremental := eq $upgrade.strategy "Incremental" }}
{{- $cluster := include "mercury.serviceCluster" . }}
{{- $pods := fromYaml $cluster }}
{{- range $pods.workerGroupSpecs }}{{ $_ := unset (unset (unset . "replicas") "minReplicas") "maxReplicas" }}{{ end }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  {{- include "mercury.metadata" (list . "") | nindent 2 }}
  {{- include "mercury.finalizer" "rayservice" | nindent 2 }}
  {{- /* KubeRay copies this to each cluster that it makes, which tells the hook whose pods are outdated. */}}
  annotations:
    checksum/pods: {{ toJson $pods | sha256sum | quote }}
spec:
  serveConfigV2: |
    {{- include "mercury.serveConfig" . | nindent 4 }}
  excludeHeadPodFromServeSvc: true
  rayClusterDeletionDelaySeconds: {{ dig "drain_seconds" 300 .Values.settings | ceil | int }}
  upgradeStrategy:
    {{- if $isIncremental }}
    type: NewClusterWithIncrementalUpgrade
    clusterUpgradeOptions:
      gatewayClassName: {{ quote $upgrade.gatewayClassName }}
      maxSurgePercent: {{ $upgrade.surgePercent }}
      stepSizePercent: {{ $upgrade.stepPercent }}
      intervalSeconds: {{ $upgrade.intervalSeconds }}
    {{- else }}
    type: {{ $upgrade.strategy }}
  # Only gateways name this port. A connection through a GPU node's proxy would die with that node.
  serveService:
    metadata:
      name: {{ .Release.Name }}-serve-svc
    spec:
      type: ClusterIP
      ports: [{name: serve, port: 8000, targetPort: api}]
    {{- end }}
  rayClusterConfig:
    {{- $cluster | nindent 4 }}
{{- if and $isIncremental (.Capabilities.APIVersions.Has "gateway.envoyproxy.io/v1alpha1/BackendTrafficPolicy") }}
---
# KubeRay's route sets no timeout, and Envoy's default would cut answers after 15 seconds.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata:
  {{- include "mercury.metadata" (list . "") | nindent 2 }}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: {{ .Release.Name }}-httproute}]
  timeout:
    http: {requestTimeout: 0s}
{{- end }}
{{- end }}
