{{- $claim := include "mercury.claim" . }}
{{- $cache := .Values.cache }}
{{- if and $claim (not $cache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "mercury.metadata" (list . "-cache") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep  # It may hold calibrations and converted models.
spec:
  accessModes: [{{ $cache.accessMode }}]
  {{- with $cache.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ $cache.size }}}
{{- end }}

{{- if and $claim $cache.build }}
{{- /* Before the new settings apply, so that a model that cannot be built stops the upgrade. A new volume comes too late for that. */}}
{{- $when := ternary "pre" "post" (not (not (or $cache.existingClaim (lookup "v1" "PersistentVolumeClaim" .Release.Namespace $claim)))) }}
{{- range $index, $model := (include "mercury.models" . | fromJson).models }}
{{- $pods := dict }}
{{- range $.Values.workers }}
  {{- if and (not $pods) (ge (int .gpus) (int $model.gpus)) }}{{ $pods = deepCopy . }}{{ end }}
{{- end }}
{{- $command := list "mercury" "build" }}
{{- /* One replica's share of a pod. */}}
{{- $share := max 1 (div $pods.gpus (max 1 $model.gpus)) }}
{{- $amount := regexFind "^[0-9.]+" $pods.memory }}
{{- $_ := set $pods "memory" (print (divf $amount $share) (trimPrefix $amount $pods.memory)) }}
{{- $_ := set $pods "cpus" (max 1 (div $pods.cpus $share)) }}
{{- $_ := set $pods "gpus" $model.gpus }}
{{- if and $model.gpus $cache.target }}
  {{- $command = concat $command (list "--backend" "tensorrt" "--target" $cache.target) }}
  {{- $_ := set $pods "gpus" 0 }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "mercury.metadata" (list $ (printf "-build-%d" $index)) | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $when }}-install,{{ $when }}-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    {{- include "mercury.pod" (dict "root" $ "role" "build" "pods" $pods "spec" "restartPolicy: Never"
      "container" (print "command: " (toJson $command)) "env" (include "mercury.settingsAsEnv" $model.settings)) | nindent 4 }}
{{- end }}
{{- end }}
