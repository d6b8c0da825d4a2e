{{- if and .Values.serve .Values.settings.keys }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "mercury.metadata" (list . "-keys") | nindent 2 }}
data:
  keys.yaml: {{ toJson (dict "keys" .Values.settings.keys) | b64enc }}
{{- end }}
