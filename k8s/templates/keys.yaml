{{- if and .Values.serve (not .Values.secrets.keys) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "mercury.metadata" (list . "-keys") | nindent 2 }}
data:
  {{- $keys := .Values.settings.keys }}
  {{- if not $keys }}
  {{- $made := dig "data" "api-key" "" (lookup "v1" "Secret" .Release.Namespace (print .Release.Name "-keys")) }}
  {{- $key := b64dec $made | default (print "msk-" (randAlphaNum 43)) }}
  {{- $keys = list (dict "name" "default" "sha256" (sha256sum $key)) }}
  api-key: {{ b64enc $key }}
  {{- end }}
  keys.yaml: {{ toJson (dict "keys" $keys) | b64enc }}
{{- end }}

{{- if and .Values.serve (not .Values.secrets.metricsKey) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "mercury.metadata" (list . "-metrics") | nindent 2 }}
data:
  {{- $made := dig "data" "key" "" (lookup "v1" "Secret" .Release.Namespace (print .Release.Name "-metrics")) }}
  key: {{ $made | default (randAlphaNum 43 | b64enc) }}
{{- end }}
