{{- with .Values.networkPolicy }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "mercury.metadata" (list $ "") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "mercury.labels" $ | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "mercury.labels" $ | nindent 14 }}
    - ports: [{port: 8000}]
      {{- with .clients }}
      from: {{ toJson . }}
      {{- end }}
    {{- if eq $.Values.mode "rayservice" }}
    - ports: [{port: 8265}, {port: 8000}]
      from: {{ toJson .operator }}
    {{- end }}
    - ports: [{port: 8000}, {port: 8080}]
      from: {{ toJson .prometheus }}
{{- end }}
{{- end }}
