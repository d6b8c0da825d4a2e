{{- define "mercury.containerSecurity" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{- define "mercury.secretEnv" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}}
{{- end }}

{{- define "mercury.apiEnv" -}}
- {name: MERCURY_KEYS_FILE, value: /etc/mercury/keys.yaml}
{{ include "mercury.secretEnv" (list "MERCURY_METRICS_KEY" (include "mercury.metricsSecret" .) "key") }}
{{- with .Values.secrets.batchStore }}
{{ include "mercury.secretEnv" (list "MERCURY_BATCH_STORE" . "url") }}
{{- end }}
{{- end }}

{{- define "mercury.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "mercury.selector" (list . (include "mercury.apiRole" .)) | nindent 8 }}
{{- end }}

{{/*
A pod template. Takes `root`, `role`, `pods` (a section such as .Values.head), and optionally `env`,
`container` and `spec`, which hold more YAML, `annotations` and `serviceAccountName`.
*/}}
{{- define "mercury.pod" -}}
{{- $values := .root.Values }}
{{- $servesApi := eq .role (include "mercury.apiRole" .root) }}
{{- $tls := and $servesApi $values.secrets.tls }}
{{- $claim := and (not (has .role (list "head" "hook"))) (include "mercury.claim" .root) }}
{{- /* A gateway needs only a tokenizer, so it stays off a volume that would tie it to the replicas' node. */}}
{{- if and (eq .role "gateway") (eq $values.cache.accessMode "ReadWriteOnce") (not (contains "\"/cache/" (toJson $values.settings))) }}
  {{- $claim = "" }}
{{- end }}
{{- $gpu := .pods.gpuResource | default "nvidia.com/gpu" }}
{{- $annotations := merge (dict) (.annotations | default dict) (.pods.annotations | default dict) }}
{{- /* KubeRay leaves tolerations out when it looks for changes. */}}
{{- with .pods.tolerations }}{{ $_ := set $annotations "checksum/tolerations" (toJson . | sha256sum) }}{{ end -}}
metadata:
  labels:
    {{- include "mercury.selector" (list .root .role) | nindent 4 }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- .spec | default "" | nindent 2 }}
  enableServiceLinks: false
  {{- /* The node autoscaler runs on the head. */}}
  automountServiceAccountToken: {{ or (hasSuffix "head" .role) (eq .role "hook") }}
  {{- with .serviceAccountName | default $values.serviceAccountName }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  {{- with $values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  {{- $placing := pick .pods "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
  {{- if .pods.gpus }}
    {{- $_ := set $placing "tolerations" (append (.pods.tolerations | default list) (dict "key" $gpu "operator" "Exists" "effect" "NoSchedule")) }}
  {{- end }}
  {{- with $placing }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  containers:
    - name: mercury
      image: {{ printf "%s:%s" $values.image.repository ($values.image.tag | default .root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      securityContext:
        {{- include "mercury.containerSecurity" . | nindent 8 }}
        readOnlyRootFilesystem: true
      resources:
        requests: {cpu: {{ quote .pods.cpus }}, memory: {{ .pods.memory }}}
        # No limit on CPU: a throttled step stalls its whole batch.
        limits:
          memory: {{ .pods.memory }}
          {{- with .pods.gpus }}
          {{ $gpu }}: {{ . }}
          {{- end }}
      {{- .container | default "" | nindent 6 }}
      env:
        - {name: XDG_CACHE_HOME, value: /cache}
        {{- if and $values.serve (ne .role "hook") }}
        - name: MERCURY_PINNED_REVISIONS
          valueFrom:
            secretKeyRef: {name: {{ .root.Release.Name }}-revisions, key: commits, optional: true}
        {{- end }}
        {{- with $values.secrets.hubToken }}
        {{- include "mercury.secretEnv" (list "HF_TOKEN" . "token") | nindent 8 }}
        {{- end }}
        {{- .env | default "" | nindent 8 }}
        {{- with $values.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with $values.envFrom }}
      envFrom:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: scratch, mountPath: /tmp}
        - {name: state, mountPath: /home/mercury/.local}
        {{- if $servesApi }}
        - {name: keys, mountPath: /etc/mercury, readOnly: true}
        {{- end }}
        {{- if $tls }}
        - {name: tls, mountPath: /etc/mercury-tls, readOnly: true}
        {{- end }}
        {{- with ternary list $values.volumeMounts (eq .role "hook") }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - name: cache
      {{- if $claim }}
      persistentVolumeClaim: {claimName: {{ quote $claim }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - {name: scratch, emptyDir: {}}
    - {name: state, emptyDir: {}}
    {{- if $servesApi }}
    - name: keys
      secret:
        secretName: {{ include "mercury.keysSecret" .root | quote }}
        items: [{key: keys.yaml, path: keys.yaml}]
    {{- end }}
    {{- if $tls }}
    - {name: tls, secret: {secretName: {{ quote $tls }}}}
    {{- end }}
    {{- with ternary list $values.volumes (eq .role "hook") }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
