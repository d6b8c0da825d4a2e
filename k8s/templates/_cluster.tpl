{{/* The parts of a Ray cluster that the RayService and the RayJob share. */}}

{{/*
Takes the kind. KubeRay adds a missing finalizer by writing the whole object back in its own spelling. It then
owns each field whose spelling changed, and Helm may no longer apply it.
*/}}
{{- define "mercury.finalizer" -}}
finalizers: [ray.io/{{ . }}-finalizer]
{{- end }}

{{- define "mercury.clusterOptions" -}}
rayVersion: {{ .Chart.Annotations.rayVersion | quote }}
authOptions:
  mode: token
  {{- with .Values.secrets.rayToken }}
  secretName: {{ quote . }}
  {{- end }}
enableInTreeAutoscaling: true
autoscalerOptions:
  version: v2
  idleTimeoutSeconds: {{ int .Values.idleSeconds }}
  securityContext:
    {{- include "mercury.containerSecurity" . | nindent 4 }}
{{- end }}

{{/* Only token ids and text pass through Ray's object store, which would take 30% of the memory. */}}
{{- define "mercury.startParams" -}}
num-cpus: {{ .cpus | default 0 | quote }}
num-gpus: {{ .gpus | default 0 | quote }}
object-store-memory: "268435456"
{{- end }}

{{/* As in mercury_serve.deploy.environment. */}}
{{- define "mercury.rayEnv" -}}
- {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
- {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
- {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "3600"}
- {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
- {name: RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT, value: "1000000"}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
- {name: RAY_USAGE_STATS_REPORT_URL, value: "off"}
{{- end }}

{{/* JSON: the least and the most pods of each group, with room for an update's extra replicas. */}}
{{- define "mercury.podBounds" -}}
{{- $gateways := .Values.settings.gateways | default 1 | int }}
{{- $bounds := dict "gateway" (dict "minReplicas" $gateways "maxReplicas" (mul 2 $gateways)) }}
{{- range $name, $group := .Values.workers }}
  {{- $surge := divf (mul $group.maxPods $.Values.upgrade.surgePercent) 100 | ceil }}
  {{- $_ := set $bounds $name (dict "minReplicas" $group.minPods "maxReplicas" (add $group.maxPods $surge)) }}
{{- end }}
{{- toJson $bounds }}
{{- end }}

{{- define "mercury.nodeProbe" -}}
httpGet: {path: /api/healthz, port: 52365}
periodSeconds: 5
timeoutSeconds: 5
{{- end }}

{{/* Takes the readiness probe, if it is not the node's. */}}
{{- define "mercury.probes" -}}
startupProbe:
  {{- include "mercury.nodeProbe" . | nindent 2 }}
  failureThreshold: 120
livenessProbe:
  {{- include "mercury.nodeProbe" . | nindent 2 }}
  failureThreshold: 60
readinessProbe:
  {{- . | default (include "mercury.nodeProbe" .) | nindent 2 }}
{{- end }}

{{/* The proxy stops answering here when its node drains. */}}
{{- define "mercury.proxyProbe" -}}
httpGet: {path: /-/healthz, port: 8000}
periodSeconds: 2
timeoutSeconds: 2
failureThreshold: 2
{{- end }}

{{/* A draining node's replicas first start elsewhere, and then finish their answers. */}}
{{- define "mercury.drainSeconds" -}}
{{- addf (dig "startup_seconds" 60 .Values.settings) (dig "drain_seconds" 300 .Values.settings) | ceil | int }}
{{- end }}

{{- define "mercury.servingEnv" -}}
{{ include "mercury.rayEnv" . }}
- {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: {{ include "mercury.drainSeconds" . | quote }}}
{{- end }}

{{- define "mercury.grace" -}}
terminationGracePeriodSeconds: {{ add (include "mercury.drainSeconds" .) 30 }}
{{- end }}
