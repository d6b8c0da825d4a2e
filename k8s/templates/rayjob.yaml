{{- if .Values.batch.input }}
{{- $model := first (include "mercury.models" . | fromJson).models }}
{{- $settings := merge (ternary dict (dict "threads" $model.cpus) (not (not $model.gpus))) $model.settings }}
{{- $words := list }}
{{- range concat (list .Values.batch.input .Values.batch.output "--address" "auto" "--max-workers" $model.max "--json") .Values.batch.args }}
  {{- $words = append $words (printf "'%s'" (ternary . (toJson .) (kindIs "string" .) | replace "'" `'\''`)) }}
{{- end }}
apiVersion: ray.io/v1
kind: RayJob
metadata:
  {{- include "mercury.metadata" (list . "-batch") | nindent 2 }}
  {{- include "mercury.finalizer" "rayjob" | nindent 2 }}
spec:
  # A submitter pod would pass the arguments through a second shell.
  submissionMode: HTTPMode
  entrypoint: {{ printf "mercury batch %s >>/proc/1/fd/1 2>&1" (join " " $words) | quote }}
  # Each try goes on from the rows that are finished.
  backoffLimit: {{ .Values.batch.retries }}
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 300
  rayClusterSpec:
    {{- include "mercury.clusterOptions" . | nindent 4 }}
    headGroupSpec:
      rayStartParams:
        {{- include "mercury.startParams" dict | nindent 8 }}
      template:
        {{- include "mercury.pod" (dict "root" . "role" "batch-head" "pods" .Values.head
          "env" (print (include "mercury.rayEnv" .) (include "mercury.settingsAsEnv" $settings))) | nindent 8 }}
    workerGroupSpecs:
      {{- range $name, $group := .Values.workers }}
      # The job learns from the first pods what a worker has.
      - groupName: {{ quote $name }}
        replicas: {{ max 1 $group.minPods }}
        minReplicas: {{ max 1 $group.minPods }}
        maxReplicas: {{ $group.maxPods }}
        rayStartParams:
          {{- include "mercury.startParams" $group | nindent 10 }}
        template:
          {{- include "mercury.pod" (dict "root" $ "role" "batch-worker" "pods" $group "env" (include "mercury.rayEnv" $)) | nindent 10 }}
      {{- end }}
{{- end }}
