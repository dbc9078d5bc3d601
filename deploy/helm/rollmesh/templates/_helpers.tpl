{{/* Short enough for a Job's pods to have valid host names. */}}
{{- define "rollmesh.name" -}}
{{- if gt (len .Release.Name) 36 -}}
{{ .Release.Name | trunc 27 | trimSuffix "-" }}-{{ .Release.Name | sha256sum | trunc 8 }}
{{- else -}}
{{ .Release.Name }}
{{- end -}}
{{- end }}

{{- define "rollmesh.meshLabels" -}}
app.kubernetes.io/name: rollmesh
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list root service). */}}
{{- define "rollmesh.labels" -}}
{{ include "rollmesh.meshLabels" (index . 0) }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{- define "rollmesh.metadata" -}}
name: {{ include "rollmesh.name" (index . 0) }}-{{ index . 1 }}
labels: {{- include "rollmesh.labels" . | nindent 2 }}
{{- end }}

{{- define "rollmesh.port" -}}
{{ get (dict "router" 50051 "staleness" 50052 "trainer" 50053 "rollout" 50054 "driver" 50055) . }}
{{- end }}

{{- define "rollmesh.tokenSecret" -}}
{{ .Values.security.bearerTokenSecret | default (printf "%s-token" (include "rollmesh.name" .)) }}
{{- end }}

{{/* Takes (list root service): the claim with that service's state. */}}
{{- define "rollmesh.claim" -}}
{{- $root := index . 0 }}{{ $service := index . 1 -}}
{{ (get $root.Values $service).storage.existingClaim | default (printf "%s-%s" (include "rollmesh.name" $root) $service) }}
{{- end }}

{{- define "rollmesh.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: { drop: [ALL] }
{{- end }}

{{/*
A Job's pod template cannot change, so the Job is named after it: an upgrade that changes the pod
starts a new Job, which continues the run. Takes a dict of root, service, pod and count.
*/}}
{{- define "rollmesh.job" -}}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "rollmesh.name" .root }}-{{ .service }}-{{ print .pod .count | sha256sum | trunc 8 }}
  labels: {{- include "rollmesh.labels" (list .root .service) | nindent 4 }}
spec:
  completionMode: Indexed
  completions: {{ .count }}
  parallelism: {{ .count }}
  backoffLimit: {{ mul 10 .count }}
  podFailurePolicy:
    rules:
      # Pre-emption and eviction are not the run's fault.
      - action: Ignore
        onPodConditions: [{ type: DisruptionTarget, status: "True" }]
  template: {{- .pod | nindent 4 }}
{{- end }}
