{{- define "mercury.monitorMetadata" -}}
{{ include "mercury.metadata" . }}
  {{- with (first .).Values.monitoring.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- if .Values.serve }}
{{- $wanted := toString .Values.monitoring.monitors }}
{{- if or (eq $wanted "true") (and (eq $wanted "auto") (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor")) }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "mercury.monitorMetadata" (list . "") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "mercury.selector" (list . "gateway") | nindent 6 }}
  podMetricsEndpoints:
    - port: api
      authorization:
        credentials: {name: {{ include "mercury.metricsSecret" . | quote }}, key: key}
      relabelings: [{action: replace, targetLabel: job, replacement: {{ include "mercury.job" . }}}]
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "mercury.monitorMetadata" (list . "") | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace `job=~"mercury.*"` (printf "job=%q" (include "mercury.job" .)) | nindent 2 }}
{{- with .Values.secrets.rayToken }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "mercury.monitorMetadata" (list $ "-ray") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "mercury.labels" $ | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      authorization:
        credentials: {name: {{ quote . }}, key: auth_token}
      relabelings: [{action: replace, targetLabel: job, replacement: ray/{{ $.Release.Namespace }}/{{ $.Release.Name }}}]
{{- end }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mercury.metadata" (list . "-dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  mercury-serve.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- end }}
