{{/* Takes what mercury.hook takes, and a weight. */}}
{{- define "mercury.hookMetadata" -}}
{{- $hook := first . }}
{{- include "mercury.metadata" (list $hook.root $hook.suffix) }}
annotations:
  helm.sh/hook: {{ $hook.events }}
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  helm.sh/hook-output-log-policy: hook-failed
{{- end }}

{{/*
A Job that runs mercury_serve.deploy.helm_hook, and its account. Takes `root`, the `suffix` of their name, Helm's
`events`, the `plan`, which maps that module's functions to their arguments, and the `rules` that they need.
With `readsBucket`, it has the account, the annotations and the files that give the other pods their credentials.
*/}}
{{- define "mercury.hook" -}}
{{- $values := .root.Values }}
{{- $name := print .root.Release.Name .suffix }}
{{- $placed := ternary $values.head (first (values $values.workers)) (eq $values.mode "rayservice") }}
{{- $pods := merge (dict "cpus" 0.1 "memory" "256Mi") (pick $placed "nodeSelector" "tolerations") }}
{{- $account := $name }}
{{- $volumes := list }}
{{- $mounts := list }}
{{- if .readsBucket }}
  {{- $account = $values.serviceAccountName | default "default" }}
  {{- $_ := set $pods "annotations" $placed.annotations }}
  {{- range $volume := $values.volumes }}
    {{- if or .secret .configMap .projected .csi }}
      {{- $volumes = append $volumes . }}
      {{- range $values.volumeMounts }}{{ if eq .name $volume.name }}{{ $mounts = append $mounts . }}{{ end }}{{ end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- /* A cached model can be pinned while its source is down. A new volume is made after the hook. */}}
{{- $claim := and .plan.pin_revisions (eq $values.cache.accessMode "ReadWriteMany") (include "mercury.claim" .root) }}
{{- if and $claim (not $values.cache.existingClaim) (not (lookup "v1" "PersistentVolumeClaim" .root.Release.Namespace $claim)) }}
  {{- $claim = "" }}
{{- end }}
{{- $command := list "python" "-m" "mercury_serve.deploy.helm_hook" (toJson .plan | replace "$" "$$") }}
{{- if not .readsBucket }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "mercury.hookMetadata" (list . -2) | nindent 2 }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "mercury.hookMetadata" (list . -2) | nindent 2 }}
rules:
  {{- .rules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "mercury.hookMetadata" (list . -2) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ quote $account }}, namespace: {{ .root.Release.Namespace | quote }}}]
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "mercury.hookMetadata" (list . -1) | nindent 2 }}
spec:
  backoffLimit: 2
  template:
    {{- include "mercury.pod" (dict "root" .root "role" "hook" "pods" $pods "serviceAccountName" $account
      "claim" $claim "volumes" $volumes "volumeMounts" $mounts
      "spec" "restartPolicy: Never" "container" (print "command: " (toJson $command))) | nindent 4 }}
{{- end }}
