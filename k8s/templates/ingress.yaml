{{- with .Values.ingress }}
{{- if and .enabled $.Values.serve }}
{{- /* The service bounds bodies itself. */}}
{{- $streaming := dict
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-request-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-body-size" "0"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "3600" }}
{{- if $.Values.secrets.tls }}{{ $_ := set $streaming "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS" }}{{ end }}
{{- $prefix := $.Values.settings.root_path | default "" | trimSuffix "/" }}
{{- $paths := dict "/v1" "Prefix" "/tokenize" "Exact" "/detokenize" "Exact" }}
{{- if .playground }}
  {{- $paths = merge $paths (dict "/" "Exact" "/playground" "Prefix") }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "mercury.metadata" (list $ "") | nindent 2 }}
  annotations:
    {{- toYaml (merge (dict) .annotations $streaming) | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls: [{hosts: [{{ quote .host }}], secretName: {{ quote .tlsSecret }}}]
  {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          {{- range $path, $type := $paths }}
          - path: {{ print $prefix $path }}
            pathType: {{ $type }}
            backend:
              service: {name: {{ $.Release.Name }}-serve-svc, port: {name: serve}}
          {{- end }}
{{- end }}
{{- end }}
