{{/* Takes the root and a weight. */}}
{{- define "mercury.hookMetadata" -}}
{{ include "mercury.metadata" (list (first .) "-prepare") }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade,pre-rollback
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{- if .Values.serve }}
{{- /* The steps are functions of mercury_serve.deploy.helm_hook. */}}
{{- $name := .Release.Name }}
{{- $models := list }}
{{- range (include "mercury.models" . | fromJson).models }}
  {{- if .settings.model }}{{ $models = append $models (pick .settings "model" "revision") }}{{ end }}
{{- end }}
{{- $plan := dict "pin_revisions" (list (print $name "-revisions") $models) }}
{{- if .Values.settings.keys }}
  {{- $_ := set $plan "remove_generated_api_key" (list (print $name "-keys")) }}
{{- else if not .Values.secrets.keys }}
  {{- $_ := set $plan "generate_api_key" (list (print $name "-keys")) }}
{{- end }}
{{- if not .Values.secrets.metricsKey }}
  {{- $_ := set $plan "generate_metrics_key" (list (print $name "-metrics")) }}
{{- end }}
{{- $hasRay := eq .Values.mode "rayservice" }}
{{- if $hasRay }}
  {{- $_ := set $plan "set_pod_bounds" (list $name (include "mercury.podBounds" . | fromJson)) }}
{{- end }}
{{- $placed := ternary .Values.head (first (values .Values.workers)) $hasRay }}
{{- $pods := merge (dict "cpus" 0.1 "memory" "256Mi") (pick $placed "nodeSelector" "tolerations") }}
{{- $command := list "python" "-m" "mercury_serve.deploy.helm_hook" (toJson $plan | replace "$" "$$") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "mercury.hookMetadata" (list . -2) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "mercury.hookMetadata" (list . -2) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ $name }}-keys, {{ $name }}-metrics, {{ $name }}-revisions]
    verbs: [get, create, patch, delete]
  {{- if $hasRay }}
  - {apiGroups: [ray.io], resources: [rayservices], resourceNames: [{{ quote $name }}], verbs: [get]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "mercury.hookMetadata" (list . -2) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-prepare}
subjects: [{kind: ServiceAccount, name: {{ $name }}-prepare, namespace: {{ .Release.Namespace | quote }}}]
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "mercury.hookMetadata" (list . -1) | nindent 2 }}
spec:
  backoffLimit: 2
  template:
    {{- include "mercury.pod" (dict "root" . "role" "hook" "pods" $pods "serviceAccountName" (print $name "-prepare")
      "spec" "restartPolicy: Never" "container" (print "command: " (toJson $command))) | nindent 4 }}
{{- end }}
