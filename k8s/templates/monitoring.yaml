{{- define "mercury.monitorMetadata" -}}
{{ include "mercury.metadata" . }}
  {{- with (first .).Values.monitoring.labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{- if .Values.serve }}
{{- if include "mercury.isWanted" (list . .Values.monitoring.monitors "monitoring.coreos.com/v1/PodMonitor") }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "mercury.monitorMetadata" (list . "") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "mercury.selector" (list . (include "mercury.apiRole" .)) | nindent 6 }}
  podMetricsEndpoints:
    - port: api
      authorization:
        credentials: {name: {{ include "mercury.metricsSecret" . | quote }}, key: key}
      relabelings: [{action: replace, targetLabel: job, replacement: {{ include "mercury.job" . }}}]
      {{- if .Values.secrets.tls }}
      # Pods are scraped by their addresses, which no certificate names.
      scheme: https
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
      {{- if eq .Values.mode "standalone" }}
      # The rules and the dashboard tell gateways and replicas apart by these labels.
      metricRelabelings:
        - {action: replace, sourceLabels: [pod], targetLabel: gateway}
        - {action: replace, sourceLabels: [pod], targetLabel: replica}
      {{- end }}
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
