{{- define "mercury.containerSecurity" -}}
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
{{- end }}

{{- define "mercury.secretEnv" -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}}
{{- end }}

{{/*
A pod template. Takes `root`, `role`, `pods` (a section such as .Values.head), and optionally `env`,
`container` and `spec`, which hold more YAML, and `annotations`.
*/}}
{{- define "mercury.pod" -}}
{{- $values := .root.Values }}
{{- $isGateway := eq .role "gateway" }}
{{- $isHead := hasSuffix "head" .role }}
{{- $claim := and (ne .role "head") (include "mercury.claim" .root) }}
{{- $gpu := .pods.gpuResource | default "nvidia.com/gpu" -}}
metadata:
  labels:
    {{- include "mercury.selector" (list .root .role) | nindent 4 }}
  {{- with merge (dict) (.annotations | default dict) (.pods.annotations | default dict) }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- .spec | default "" | nindent 2 }}
  enableServiceLinks: false
  {{- /* The node autoscaler runs on the head. */}}
  automountServiceAccountToken: {{ $isHead }}
  {{- with $values.serviceAccountName }}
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
  {{- $placing := pick .pods "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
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
        {{- if $isGateway }}
        - {name: keys, mountPath: /etc/mercury, readOnly: true}
        {{- end }}
        {{- with $values.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - name: cache
      {{- if $claim }}
      persistentVolumeClaim: {claimName: {{ quote $claim }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    {{- if $isGateway }}
    - name: keys
      secret:
        secretName: {{ $values.secrets.keys | default (print .root.Release.Name "-keys") | quote }}
        items: [{key: keys.yaml, path: keys.yaml}]
    {{- end }}
    {{- with $values.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
