{{/*
A change to `args` restarts every replica. What can change without that goes under `deployments`:
mercury_serve.reloading lists those settings, and mercury_serve.deploy.application names the deployments.
*/}}
{{- define "mercury.serveConfig" -}}
{{- $models := (include "mercury.models" . | fromJson).models }}
{{- $liveOfModel := list "deadline_ms" "ttft_ms" "tpot_ms" "min_quality" "content_filter" "min_replicas" "max_replicas" }}
{{- $fixed := omit .Values.settings "keys" "gateways" "max_body_bytes" "max_file_bytes" }}
{{- range $liveOfModel }}{{ $_ := unset $fixed . }}{{ end }}
{{- $_ := set $fixed "batch_api" (dig "batch_api" (not (not .Values.secrets.batchStore)) $fixed) }}
{{- if not .Values.secrets.batchStore }}{{ $_ := set $fixed "response_store_seconds" 0 }}{{ end }}
{{- range list "model" "deployment_id" }}{{ if not (get $fixed .) }}{{ $_ := unset $fixed . }}{{ end }}{{ end }}
{{- $entries := list }}
{{- $live := list }}
{{- range $index, $model := $models }}
  {{- $threads := ternary dict (dict "threads" $model.cpus) (not (not $model.gpus)) }}
  {{- if $.Values.settings.models }}
    {{- $entry := deepCopy (index $.Values.settings.models $index) }}
    {{- range $liveOfModel }}{{ $_ := unset $entry . }}{{ end }}
    {{- $entries = append $entries (merge $threads $entry) }}
  {{- else }}
    {{- $fixed = merge $fixed $threads }}
  {{- end }}
  {{- $own := dict }}
  {{- range $liveOfModel }}{{ if hasKey $model.settings . }}{{ $_ := set $own . (get $model.settings .) }}{{ end }}{{ end }}
  {{- $live = append $live (set (set $own "min_replicas" $model.min) "max_replicas" $model.max) }}
{{- end }}
{{- if $entries }}{{ $_ := set $fixed "models" $entries }}{{ end -}}
proxy_location: EveryNode
http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: mercury
    import_path: mercury_serve.deploy.serve_config:build
    args:
      settings:
        {{- toYaml $fixed | nindent 8 }}
      gateway_nodes: true
      nodes:
        {{- range .Values.workers }}
        - {CPU: {{ .cpus }}, GPU: {{ .gpus | default 0 }}}
        {{- end }}
    deployments:
      - name: Gateway
        max_surge_percent: {{ .Values.upgrade.surgePercent }}
        num_replicas: {{ .Values.settings.gateways | default 1 }}
        user_config:
          {{- toYaml (set (pick .Values.settings "max_body_bytes" "max_file_bytes") "models" $live) | nindent 10 }}
      {{- range $models }}
      {{- $plain := regexReplaceAll "[^A-Za-z0-9]+" .name "-" | trunc -32 | trimAll "-" }}
      - name: Replica{{ if gt (len $models) 1 }}-{{ $plain }}-{{ sha256sum .name | trunc 8 }}{{ end }}
        max_surge_percent: {{ $.Values.upgrade.surgePercent }}
        autoscaling_config:
          min_replicas: {{ .min }}
          max_replicas: {{ .max }}
          {{- if $.Values.upgrade.initialReplicas }}
          initial_replicas: {{ max .min (min .max $.Values.upgrade.initialReplicas) }}
          {{- end }}
          policy:
            policy_function: mercury_serve.deploy.policy:FullQualityPolicy
            policy_kwargs: {{ pick .settings "startup_seconds" "scale_down_seconds" "target_utilization" "quality_budget" "max_sequences" | toJson }}
          upscale_delay_s: 0
          downscale_delay_s: 0
          metrics_interval_s: 1
          look_back_period_s: 3
      {{- end }}
{{- end }}
