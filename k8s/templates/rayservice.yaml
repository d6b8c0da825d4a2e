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

{{- define "mercury.gatewayEnv" -}}
{{ include "mercury.servingEnv" . }}
- {name: MERCURY_KEYS_FILE, value: /etc/mercury/keys.yaml}
{{ include "mercury.secretEnv" (list "MERCURY_METRICS_KEY" (include "mercury.metricsSecret" .) "key") }}
{{- with .Values.secrets.batchStore }}
{{ include "mercury.secretEnv" (list "MERCURY_BATCH_STORE" . "url") }}
{{- end }}
{{- end }}

{{- define "mercury.gatewaySpec" -}}
{{ include "mercury.grace" . }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "mercury.selector" (list . "gateway") | nindent 8 }}
{{- end }}

{{- if .Values.serve }}
{{- $upgrade := .Values.upgrade }}
{{- $isIncremental := eq $upgrade.strategy "Incremental" }}
{{- $gateways := .Values.settings.gateways | default 1 | int }}
{{- $weights := list }}
{{- range (include "mercury.models" . | fromJson).models }}
  {{- $weights = append $weights (pick .settings "model" "revision") }}
{{- end }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  {{- include "mercury.metadata" (list . "") | nindent 2 }}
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
    {{- include "mercury.clusterOptions" . | nindent 4 }}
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
        {{- include "mercury.startParams" dict | nindent 8 }}
      {{- /* Other weights make a new cluster, since no answer can move between two models. */}}
      template:
        {{- include "mercury.pod" (dict "root" . "role" "head" "pods" .Values.head
          "annotations" (dict "checksum/weights" (toJson $weights | sha256sum))
          "env" (include "mercury.rayEnv" .) "container" (include "mercury.headContainer" .)) | nindent 8 }}
    workerGroupSpecs:
      - groupName: gateway
        replicas: {{ $gateways }}
        minReplicas: {{ $gateways }}
        maxReplicas: {{ mul 2 $gateways }}
        rayStartParams:
          {{- include "mercury.startParams" dict | nindent 10 }}
          resources: '"{\"gateway\": 1, \"ledger\": 1}"'
        template:
          {{- include "mercury.pod" (dict "root" . "role" "gateway" "pods" .Values.gateway
            "env" (include "mercury.gatewayEnv" .) "container" (include "mercury.gatewayContainer" .)
            "spec" (include "mercury.gatewaySpec" .)) | nindent 10 }}
      {{- /* An incremental upgrade's Services are KubeRay's own, and reach every pod that is ready. */}}
      {{- $probes := include "mercury.probes" (ternary (include "mercury.proxyProbe" .) "" $isIncremental) }}
      {{- range $name, $group := .Values.workers }}
      - groupName: {{ quote $name }}
        replicas: {{ $group.minPods }}
        minReplicas: {{ $group.minPods }}
        maxReplicas: {{ add $group.maxPods (divf (mul $group.maxPods $upgrade.surgePercent) 100 | ceil) }}
        rayStartParams:
          {{- include "mercury.startParams" $group | nindent 10 }}
        template:
          {{- include "mercury.pod" (dict "root" $ "role" "worker" "pods" $group
            "env" (include "mercury.servingEnv" $) "container" $probes "spec" (include "mercury.grace" $)) | nindent 10 }}
      {{- end }}
{{- end }}
