{{- if and .Values.serve .Values.disruptionBudgets }}
{{- /* Kubernetes cannot count a RayCluster's pods, so only a whole minAvailable works. */}}
{{- $workers := 0 }}
{{- range .Values.workers }}{{ $workers = add $workers .minPods }}{{ end }}
{{- $least := dict
  "head" (ternary 1 0 (not .Values.redis.address))
  "gateway" (sub (.Values.settings.gateways | default 1) 1)
  "worker" (max (sub $workers 1) 0) }}
{{- if eq .Values.mode "standalone" }}{{ $least = dict "server" 1 }}{{ end }}
{{- range $role, $count := $least }}
{{- if $count }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "mercury.metadata" (list $ (print "-" $role)) | nindent 2 }}
spec:
  {{ ternary "maxUnavailable" "minAvailable" (eq $role "server") }}: {{ $count }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "mercury.selector" (list $ $role) | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
