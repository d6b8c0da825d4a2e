{{- define "mercury.name" -}}
{{- if gt (len .Release.Name) 41 }}
{{- fail "the release's name may have 41 characters, since KubeRay adds to it" }}
{{- end }}
{{- .Release.Name }}
{{- end }}

{{/* No version here: pods carry these, and a change to a pod makes a new cluster. */}}
{{- define "mercury.labels" -}}
app.kubernetes.io/part-of: mercury-serve
app.kubernetes.io/instance: {{ include "mercury.name" . | quote }}
{{- end }}

{{/* Takes the root and a role. */}}
{{- define "mercury.selector" -}}
{{ include "mercury.labels" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the root and what follows the release's name. */}}
{{- define "mercury.metadata" -}}
name: {{ print (include "mercury.name" (first .)) (last .) | quote }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "mercury.labels" (first .) | nindent 2 }}
{{- end }}

{{- define "mercury.claim" -}}
{{- .Values.cache.existingClaim | default (and .Values.cache.size (print .Release.Name "-cache")) }}
{{- end }}

{{- define "mercury.metricsSecret" -}}
{{- .Values.secrets.metricsKey | default (print .Release.Name "-metrics") }}
{{- end }}

{{- define "mercury.keysSecret" -}}
{{- .Values.secrets.keys | default (print .Release.Name "-keys") }}
{{- end }}

{{/* The role of the pods that serve the API. */}}
{{- define "mercury.apiRole" -}}
{{- ternary "server" "gateway" (eq .Values.mode "standalone") }}
{{- end }}

{{/* Takes the root, a value that is true, false or auto, and the kind that auto looks for. */}}
{{- define "mercury.isWanted" -}}
{{- $wanted := toString (index . 1) }}
{{- if or (eq $wanted "true") (and (eq $wanted "auto") ((first .).Capabilities.APIVersions.Has (last .))) }}true{{ end }}
{{- end }}

{{/* Prometheus' label for this release's scrapes. */}}
{{- define "mercury.job" -}}
mercury/{{ .Release.Namespace }}/{{ .Release.Name }}
{{- end }}
