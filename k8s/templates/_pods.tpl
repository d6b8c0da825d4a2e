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

{{/* Takes what mercury.pod takes. */}}
{{- define "mercury.ownEnv" -}}
- {name: XDG_CACHE_HOME, value: /cache}
{{- if and .root.Values.serve (ne .role "hook") }}
- name: MERCURY_PINNED_REVISIONS
  valueFrom:
    secretKeyRef: {name: {{ .root.Release.Name }}-revisions, key: commits, optional: true}
{{- end }}
{{- with .root.Values.secrets.hubToken }}
{{ include "mercury.secretEnv" (list "HF_TOKEN" . "token") }}
{{- end }}
{{ .env | default "" }}
{{- end }}

{{/* Takes variables. Server-side apply refuses a list in which a name comes twice. */}}
{{- define "mercury.lastOfEachName" -}}
{{- $kept := list }}
{{- $seen := dict }}
{{- range reverse . }}
  {{- if not (hasKey $seen .name) }}{{ $kept = prepend $kept . }}{{ end }}
  {{- $_ := set $seen .name true }}
{{- end }}
{{- toYaml $kept }}
{{- end }}

{{/*
Changes the map that it takes. Server-side apply makes null of a map that an upgrade empties, which KubeRay's CRDs
refuse. A volume with no source is an emptyDir.
*/}}
{{- define "mercury.dropEmptyMaps" -}}
{{- range $key, $value := . }}
  {{- if kindIs "map" $value }}
    {{- include "mercury.dropEmptyMaps" $value }}
    {{- if not $value }}{{ $_ := unset $ $key }}{{ end }}
  {{- end }}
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
`container` and `spec`, which hold more YAML, and `annotations`. A hook's pod takes its `serviceAccountName`, and
the only `claim`, `volumes` and `volumeMounts` that it gets.
*/}}
{{- define "mercury.pod" -}}
{{- $values := .root.Values }}
{{- $servesApi := eq .role (include "mercury.apiRole" .root) }}
{{- $tls := and $servesApi $values.secrets.tls }}
{{- $isHook := eq .role "hook" }}
{{- $claim := ternary .claim (and (ne .role "head") (include "mercury.claim" .root)) $isHook }}
{{- $storage := ternary . $values $isHook }}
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
  automountServiceAccountToken: {{ or (hasSuffix "head" .role) $isHook }}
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
  {{- $volumes := $storage.volumes | default list }}
  {{- /* The other groups of a Ray cluster are in a list that is replaced whole. */}}
  {{- if hasSuffix "head" .role }}
    {{- $placing = deepCopy $placing }}
    {{- $volumes = deepCopy $volumes }}
    {{- range append $volumes $placing }}{{ include "mercury.dropEmptyMaps" . }}{{ end }}
  {{- end }}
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
        {{- include "mercury.lastOfEachName" (concat (include "mercury.ownEnv" . | fromYamlArray) $values.env) | nindent 8 }}
      {{- /* First, so that an id from any other source takes precedence. */}}
      {{- $identity := dict "secretRef" (dict "name" (print .root.Release.Name "-identity") "optional" true) }}
      {{- with ternary (prepend $values.envFrom $identity) $values.envFrom $servesApi }}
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
        {{- with $storage.volumeMounts }}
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
    {{- with $volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
