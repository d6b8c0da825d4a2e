{{/*
JSON: {models: [...]}, with for each model its merged `settings`, its `name`, the `gpus` and `cpus` of one
replica, and its `min` and `max` replicas. It follows mercury_serve.deploy.placement.
*/}}
{{- define "mercury.models" -}}
{{- $shared := omit .Values.settings "models" }}
{{- $entries := .Values.settings.models | default (list dict) }}
{{- $mostGpus := 0 }}
{{- $fewestCpus := 1000000 }}
{{- range .Values.workers }}
  {{- $mostGpus = max $mostGpus (.gpus | default 0) }}
  {{- $fewestCpus = min $fewestCpus .cpus }}
{{- end }}
{{- $models := list }}
{{- $needed := 0.0 }}
{{- range $entry := $entries }}
  {{- $settings := deepCopy $shared }}
  {{- range $key, $value := $entry }}{{ $_ := set $settings $key $value }}{{ end }}
  {{- $name := $settings.served_model_name | default $settings.model | default "mercury-mini" }}
  {{- range $models }}
    {{- if eq .name $name }}{{ fail (printf "two models are called %s; give each its own served_model_name" $name) }}{{ end }}
  {{- end }}

  {{- $backend := $settings.backend | default "auto" }}
  {{- $device := $settings.device | default "auto" }}
  {{- $size := $settings.tensor_parallel_size | default 1 | int64 }}
  {{- $onGpus := and $mostGpus (not (has $backend (list "native" "onnxruntime"))) (ne $device "cpu") }}
  {{- if and (gt $size 1) (gt $size $mostGpus) }}
    {{- fail (printf "%s: tensor_parallel_size is %d, but no pod of workers has more than %d gpus, and a replica does not span pods" $name $size $mostGpus) }}
  {{- else if and (gt $size 1) (not (has $backend (list "auto" "torch" "tensorrt"))) }}
    {{- fail (printf "%s: tensor_parallel_size above 1 needs backend torch or tensorrt" $name) }}
  {{- else if and (eq $backend "tensorrt") (not $mostGpus) }}
    {{- fail (printf "%s: backend tensorrt needs workers with gpus" $name) }}
  {{- else if and (eq $device "cuda") (not $mostGpus) }}
    {{- fail (printf "%s: device cuda needs workers with gpus" $name) }}
  {{- else if or (and (eq $device "cuda") (not $onGpus)) (and (eq $device "cpu") (eq $backend "tensorrt")) }}
    {{- fail (printf "%s: backend %s does not run on device %s" $name $backend $device) }}
  {{- end }}
  {{- $cpus := ternary 1 ($settings.threads | default (max 1 (div $fewestCpus (len $entries)))) (not (not $onGpus)) }}

  {{- $room := 0 }}
  {{- range $.Values.workers }}
    {{- $each := div .cpus $cpus }}
    {{- if $onGpus }}{{ $each = min $each (div (.gpus | default 0) $size) }}{{ end }}
    {{- $room = add $room (mul $each .maxPods) }}
  {{- end }}
  {{- $min := dig "min_replicas" 1 $settings | int64 }}
  {{- $max := $settings.max_replicas | default (max 1 $min (div $room (len $entries))) | int64 }}
  {{- if gt $min $max }}
    {{- fail (printf "%s: min_replicas (%d) is above max_replicas (%d)" $name $min $max) }}
  {{- else if gt $max $room }}
    {{- fail (printf "%s: %d replicas are asked for, but the workers have room for %d; raise maxPods, or the pods' cpus or gpus" $name $max $room) }}
  {{- end }}
  {{- if eq (not $onGpus) (not $mostGpus) }}{{ $needed = addf $needed (divf $min $room) }}{{ end }}
  {{- $models = append $models (dict "settings" $settings "name" $name "gpus" (ternary $size 0 (not (not $onGpus))) "cpus" $cpus "min" $min "max" $max) }}
{{- end }}
{{- if gt $needed 1.0001 }}
  {{- fail "the models' min_replicas do not fit on the workers together; raise maxPods" }}
{{- end }}
{{- toJson (dict "models" $models) }}
{{- end }}

{{/* JSON: for each model, the settings that decide which weights it loads. */}}
{{- define "mercury.weights" -}}
{{- $weights := list }}
{{- range (include "mercury.models" . | fromJson).models }}
  {{- $given := dict }}
  {{- range $key, $value := pick .settings "model" "revision" "draft_model" "draft_revision" }}
    {{- if $value }}{{ $_ := set $given $key $value }}{{ end }}
  {{- end }}
  {{- $weights = append $weights $given }}
{{- end }}
{{- toJson $weights }}
{{- end }}

{{/* JSON: the first group of workers that fits the model, cut to one replica's share. Takes the root and it. */}}
{{- define "mercury.replicaShare" -}}
{{- $model := last . }}
{{- $pods := dict }}
{{- range (first .).Values.workers }}
  {{- if and (not $pods) (ge (int .gpus) (int $model.gpus)) }}{{ $pods = deepCopy . }}{{ end }}
{{- end }}
{{- $share := max 1 (ternary (div $pods.gpus (max 1 $model.gpus)) (div $pods.cpus $model.cpus) (not (not $model.gpus))) }}
{{- $amount := regexFind "^[0-9.]+" $pods.memory }}
{{- if gt $share 1 }}
  {{- $_ := set $pods "memory" (print (round (divf $amount $share) 3) (trimPrefix $amount $pods.memory)) }}
{{- end }}
{{- $_ := set $pods "cpus" (max 1 (div $pods.cpus $share)) }}
{{- toJson (set $pods "gpus" $model.gpus) }}
{{- end }}

{{/* One model's settings as MERCURY_* variables, for the commands that read no Serve config. */}}
{{- define "mercury.settingsAsEnv" -}}
{{- range $key, $value := omit . "keys" "log_file" "min_replicas" "max_replicas" }}
{{- if not (kindIs "invalid" $value) }}
- name: MERCURY_{{ upper $key }}
  value: {{ ternary $value (toJson $value) (kindIs "string" $value) | replace "$" "$$" | quote }}
{{- end }}
{{- end }}
{{- end }}
