{{- $claim := include "mercury.claim" . }}
{{- $cache := .Values.cache }}
{{- $exists := and $claim (lookup "v1" "PersistentVolumeClaim" .Release.Namespace $claim) }}
{{- if and $claim (not $cache.existingClaim) }}
{{- if and (eq $cache.accessMode "ReadWriteMany") (not $cache.storageClass) (not $exists) }}
  {{- fail "a ReadWriteMany cache needs a cache.storageClass that offers it, which a default class seldom does; if the replicas share one node, set cache.accessMode to ReadWriteOnce" }}
{{- end }}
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

{{- /* A Job might land on another node than the one that a ReadWriteOnce volume is attached to. */}}
{{- if and $claim $cache.build (eq $cache.accessMode "ReadWriteMany") }}
{{- /* Before the new settings apply, so that a model that cannot be built stops the upgrade. A new volume comes too late for that. */}}
{{- $install := ternary "pre" "post" (not (not $cache.existingClaim)) }}
{{- $upgrade := ternary "pre" "post" (not (not (or $cache.existingClaim $exists))) }}
{{- range $index, $model := (include "mercury.models" . | fromJson).models }}
{{- $pods := include "mercury.replicaShare" (list $ $model) | fromJson }}
{{- $command := list "mercury" "build" }}
{{- /* Pods hold their GPUs even when idle, so by default none is free for this Job. */}}
{{- if and $model.gpus (not $cache.buildOnGpu) }}
  {{- $command = append $command "--download-only" }}
  {{- $pods = merge (dict "cpus" 1 "memory" "2Gi") (pick $.Values.head "nodeSelector" "tolerations") }}
{{- end }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "mercury.metadata" (list $ (printf "-build-%d" $index)) | nindent 2 }}
  annotations:
    helm.sh/hook: {{ $install }}-install,{{ $upgrade }}-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    {{- include "mercury.pod" (dict "root" $ "role" "build" "pods" $pods "spec" "restartPolicy: Never"
      "container" (print "command: " (toJson $command)) "env" (include "mercury.settingsAsEnv" $model.settings)) | nindent 4 }}
{{- end }}
{{- end }}
