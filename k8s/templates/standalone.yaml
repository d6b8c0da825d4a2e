{{- define "mercury.leastPods" -}}
{{- $model := first (include "mercury.models" . | fromJson).models }}
{{- max $model.min (include "mercury.replicaShare" (list . $model) | fromJson).minPods | min $model.max }}
{{- end }}

{{- define "mercury.hasKeda" -}}
{{- $model := first (include "mercury.models" . | fromJson).models }}
{{- if gt (int $model.max) (include "mercury.leastPods" . | int) }}
{{- include "mercury.isWanted" (list . .Values.keda.enabled "keda.sh/v1alpha1/ScaledObject") }}
{{- end }}
{{- end }}

{{- define "mercury.serverContainer" -}}
command: [mercury, serve, --lite, --host, 0.0.0.0]
ports: [{name: api, containerPort: 8000}]
{{- $health := printf "httpGet: {path: /health, port: api, scheme: %s}" (ternary "HTTPS" "HTTP" (not (not .Values.secrets.tls))) }}
startupProbe: { {{ $health }}, periodSeconds: 2, timeoutSeconds: 5, failureThreshold: 1800}
readinessProbe: { {{ $health }}, periodSeconds: 2, timeoutSeconds: 5}
livenessProbe: { {{ $health }}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 6}
# New connections arrive until every proxy has heard that the pod is going.
lifecycle:
  preStop: {exec: {command: [sleep, "10"]}}
{{- end }}

{{- if and .Values.serve (eq .Values.mode "standalone") }}
{{- $model := first (include "mercury.models" . | fromJson).models }}
{{- $pods := include "mercury.replicaShare" (list . $model) | fromJson }}
{{- $least := include "mercury.leastPods" . }}
{{- $hasKeda := include "mercury.hasKeda" . }}
{{- $settings := omit $model.settings "gateways" }}
{{- $_ := set $settings "batch_api" (dig "batch_api" (not (not .Values.secrets.batchStore)) $settings) }}
{{- if not .Values.secrets.batchStore }}{{ $_ := set $settings "response_store_seconds" 0 }}{{ end }}
{{- if not $model.gpus }}
  {{- $_ := set $settings "threads" $model.cpus }}
{{- else if kindIs "invalid" $settings.require_gpu }}
  {{- $_ := set $settings "require_gpu" true }}
{{- end }}
{{- if .Values.secrets.tls }}
  {{- $settings = merge $settings (dict "ssl_certfile" "/etc/mercury-tls/tls.crt" "ssl_keyfile" "/etc/mercury-tls/tls.key") }}
{{- end }}
{{- $selector := include "mercury.selector" (list . "server") }}
{{- $surge := .Values.upgrade.surgePercent }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "mercury.metadata" (list . "") | nindent 2 }}
spec:
  {{- if not $hasKeda }}
  replicas: {{ $least }}
  {{- end }}
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxSurge: {{ $surge }}%, maxUnavailable: {{ ternary 0 1 (not (not $surge)) }}}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    {{- include "mercury.pod" (dict "root" . "role" "server" "pods" $pods
      "env" (print (include "mercury.apiEnv" .) (include "mercury.settingsAsEnv" $settings))
      "container" (include "mercury.serverContainer" .)
      "spec" (printf "terminationGracePeriodSeconds: %d\n%s" (addf (dig "drain_seconds" 300 $settings) 30 | ceil | int) (include "mercury.spread" .))) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "mercury.metadata" (list . "-serve-svc") | nindent 2 }}
spec:
  selector:
    {{- $selector | nindent 4 }}
  ports: [{name: serve, port: 8000, targetPort: api, appProtocol: {{ ternary "https" "http" (not (not .Values.secrets.tls)) }}}]

{{- if $hasKeda }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "mercury.metadata" (list . "") | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ .Release.Name | quote }}}
  minReplicaCount: {{ $least }}
  maxReplicaCount: {{ $model.max }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: {{ dig "scale_down_seconds" 600 $settings | ceil | int | min 3600 }}}
  triggers:
    # Lower rungs keep the queue short under load, so its length would ask for too few pods.
    - type: prometheus
      metadata:
        serverAddress: {{ .Values.keda.prometheusUrl | quote }}
        query: {{ printf "sum(mercury_demand{job=%q})" (include "mercury.job" .) | quote }}
        threshold: {{ dig "target_utilization" 0.8 $settings | quote }}
        ignoreNullValues: "false"
{{- end }}

{{- with .Values.inferencePool.endpointPicker }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "mercury.metadata" (list $ "") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  targetPorts: [{number: 8000}]
  endpointPickerRef: {name: {{ quote . }}, port: {number: {{ $.Values.inferencePool.port }}}}
{{- end }}
{{- end }}
