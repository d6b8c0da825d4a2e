{{- define "mercury.prepareRules" -}}
{{- $name := .Release.Name }}
{{- if .Values.serve }}
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [{{ $name }}-keys, {{ $name }}-metrics, {{ $name }}-revisions, {{ $name }}-identity]
  verbs: [get, create, patch, delete]
{{- end }}
{{- if eq .Values.mode "standalone" }}
- {apiGroups: [apps], resources: [deployments], resourceNames: [{{ quote $name }}], verbs: [get, patch]}
{{- else if .Values.serve }}
- {apiGroups: [ray.io], resources: [rayservices], resourceNames: [{{ quote $name }}], verbs: [get, patch]}
- {apiGroups: [ray.io], resources: [rayclusters], verbs: [get, patch]}
{{- end }}
{{- if .Values.batch.input }}
- {apiGroups: [ray.io], resources: [rayjobs], resourceNames: [{{ $name }}-batch], verbs: [get, patch]}
{{- end }}
{{- end }}

{{- define "mercury.pinRules" -}}
- {apiGroups: [""], resources: [secrets], resourceNames: [{{ .Release.Name }}-revisions], verbs: [get, create, patch]}
{{- end }}

{{- define "mercury.replaceRules" -}}
- {apiGroups: [ray.io], resources: [rayservices], resourceNames: [{{ quote .Release.Name }}], verbs: [get]}
- {apiGroups: [ray.io], resources: [rayclusters], verbs: [get, delete]}
{{- end }}

{{- $name := .Release.Name }}
{{- $before := "pre-install,pre-upgrade,pre-rollback" }}
{{- $plan := dict }}
{{- $hasRay := eq .Values.mode "rayservice" }}
{{- $applied := list }}
{{- if .Values.serve }}
  {{- $weights := include "mercury.weights" . }}
  {{- $pin := list (print $name "-revisions") (fromJsonArray $weights) }}
  {{- /* A Job of its own, so that the pods' account is never given the keys. */}}
  {{- if contains "://" $weights }}
    {{- include "mercury.hook" (dict "root" . "suffix" "-pin" "events" $before "readsBucket" true
      "plan" (dict "pin_revisions" $pin) "rules" (include "mercury.pinRules" .)) }}
  {{- else }}
    {{- $_ := set $plan "pin_revisions" $pin }}
  {{- end }}
  {{- $_ := set $plan "generate_deployment_id" (list (print $name "-identity")) }}
  {{- if .Values.settings.keys }}
    {{- $_ := set $plan "remove_generated_api_key" (list (print $name "-keys")) }}
  {{- else if not .Values.secrets.keys }}
    {{- $_ := set $plan "generate_api_key" (list (print $name "-keys")) }}
  {{- end }}
  {{- if not .Values.secrets.metricsKey }}
    {{- $_ := set $plan "generate_metrics_key" (list (print $name "-metrics")) }}
  {{- end }}
  {{- if $hasRay }}
    {{- $_ := set $plan "set_pod_bounds" (list $name (include "mercury.podBounds" . | fromJson)) }}
    {{- $applied = append $applied (print "apis/ray.io/v1:rayservices/" $name) }}
  {{- else if not (include "mercury.hasKeda" .) }}
    {{- $applied = append $applied (print "apis/apps/v1:deployments/" $name) }}
  {{- end }}
{{- end }}
{{- if .Values.batch.input }}
  {{- $applied = append $applied (print "apis/ray.io/v1:rayjobs/" $name "-batch") }}
{{- end }}
{{- $_ := set $plan "return_fields_to_helm" (list $applied) }}
{{- include "mercury.hook" (dict "root" . "suffix" "-prepare" "events" $before
  "plan" $plan "rules" (include "mercury.prepareRules" .)) }}

{{- if and .Values.serve $hasRay (eq .Values.upgrade.strategy "None") }}
{{- include "mercury.hook" (dict "root" . "suffix" "-replace" "events" "post-upgrade,post-rollback"
  "plan" (dict "delete_outdated_clusters" (list $name)) "rules" (include "mercury.replaceRules" .)) }}
{{- end }}
