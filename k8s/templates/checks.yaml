{{- /* What values.schema.json cannot say. _models.tpl checks the models against the workers. */}}
{{- $_ := include "mercury.models" . }}
{{- $elsewhere := dict
  "api_key" "put its hash in settings.keys, or name a Secret in secrets.keys"
  "keys_file" "name a Secret in secrets.keys"
  "metrics_key" "name a Secret in secrets.metricsKey"
  "batch_store" "name a Secret in secrets.batchStore"
  "host" "the Service decides it" "port" "the Service decides it"
  "ssl_certfile" "name a Secret in secrets.tls" "ssl_keyfile" "name a Secret in secrets.tls"
  "ssl_cert_reqs" "the pods' probes have no certificate" "pinned_revisions" "set settings.revision"
  "lite" "set mode to standalone" "address" "the chart runs its own Ray" }}
{{- range $name, $instead := $elsewhere }}
  {{- if hasKey $.Values.settings $name }}{{ fail (printf "settings.%s has no place in the chart: %s" $name $instead) }}{{ end }}
{{- end }}
{{- with .Values }}
  {{- range $name, $group := .workers }}
    {{- if or (has $name (list "gateway" "headgroup")) (not (regexMatch "^[a-z]([a-z0-9-]{0,14}[a-z0-9])?$" $name)) }}
      {{- fail (printf "workers.%s needs another name, of up to 16 small letters, digits and hyphens" $name) }}
    {{- else if gt (int $group.minPods) (int $group.maxPods) }}
      {{- fail (printf "workers.%s: minPods (%d) is above maxPods (%d)" $name (int $group.minPods) (int $group.maxPods)) }}
    {{- end }}
  {{- end }}
  {{- $isIncremental := eq .upgrade.strategy "Incremental" }}
  {{- if eq .mode "standalone" }}
    {{- $models := (include "mercury.models" $ | fromJson).models }}
    {{- if or (gt (len $models) 1) (gt (len .workers) 1) }}
      {{- fail "standalone mode takes one model and one group of workers; install a release for each" }}
    {{- else if not (first $models).min }}
      {{- fail "in standalone mode nothing would wake a service with no pod; min_replicas must be 1 or more" }}
    {{- else if or $isIncremental .redis.address .batch.input }}
      {{- fail "upgrade.strategy Incremental, redis and batch need mode rayservice" }}
    {{- end }}
  {{- else if .secrets.tls }}
    {{- fail "secrets.tls needs mode standalone, since KubeRay probes the API's port in plain HTTP; use ingress.tlsSecret" }}
  {{- else if .inferencePool.endpointPicker }}
    {{- fail "an InferencePool needs mode standalone, since a RayService picks its own replicas" }}
  {{- end }}
  {{- if and .settings.keys .secrets.keys }}
    {{- fail "give settings.keys or secrets.keys, not both" }}
  {{- else if and .settings.model .settings.models }}
    {{- fail "give settings.model or settings.models, not both; `model: null` removes one that another file set" }}
  {{- else if and .settings.batch_api (not .secrets.batchStore) }}
    {{- fail "settings.batch_api needs secrets.batchStore, since a pod's disk does not last" }}
  {{- else if and .ingress.enabled (not .ingress.host) }}
    {{- fail "ingress.enabled needs ingress.host" }}
  {{- else if and $isIncremental (not .upgrade.gatewayClassName) }}
    {{- fail "upgrade.strategy Incremental needs upgrade.gatewayClassName" }}
  {{- else if and $isIncremental (gt (int .upgrade.stepPercent) (int .upgrade.surgePercent)) }}
    {{- fail "upgrade.stepPercent is above upgrade.surgePercent" }}
  {{- else if and $isIncremental .ingress.enabled }}
    {{- fail "with upgrade.strategy Incremental, KubeRay routes through a Gateway, and there is no Service for an Ingress" }}
  {{- else if and .redis.passwordSecret (not .redis.address) }}
    {{- fail "redis.passwordSecret needs redis.address" }}
  {{- else if ne (not .batch.input) (not .batch.output) }}
    {{- fail "a batch job needs both batch.input and batch.output" }}
  {{- else if and .batch.input (gt (len (.settings.models | default list)) 1) }}
    {{- fail "a batch job takes one model" }}
  {{- else if not (or .serve .batch.input) }}
    {{- fail "with serve off and no batch.input, there is nothing to install" }}
  {{- end }}
{{- end }}
{{- $names := list }}
{{- $isOpen := false }}
{{- range (include "mercury.models" . | fromJson).models }}
  {{- range concat (list .name) (.settings.served_model_aliases | default list) (keys (.settings.adapters | default dict)) | uniq }}
    {{- if has . $names }}{{ fail (printf "%s is a name, an alias or an adapter of two models; list it under one" .) }}{{ end }}
    {{- $names = append $names . }}
  {{- end }}
  {{- $isOpen = or $isOpen .settings.adapter_dir }}
{{- end }}
{{- $seen := list }}
{{- range $key := .Values.settings.keys }}
  {{- if or (has $key.name $seen) (has (lower $key.sha256) $seen) }}{{ fail (printf "settings.keys: %s repeats a name or a sha256" $key.name) }}{{ end }}
  {{- $seen = concat $seen (list $key.name (lower $key.sha256)) }}
  {{- range $key.models }}
    {{- if not (or $isOpen (has . $names)) }}{{ fail (printf "settings.keys: %s names the model %s, which is not served" $key.name .) }}{{ end }}
  {{- end }}
{{- end }}
