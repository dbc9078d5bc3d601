{{- with .Values.project.files }}
{{- if $.Values.project.existingClaim }}
{{- fail "set either project.existingClaim or project.files, not both" }}
{{- end }}
{{- if not (hasKey . "config.toml") }}
{{- fail "project.files needs a config.toml" }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "rollmesh.metadata" (list $ "project") | nindent 2 }}
data: {{- toYaml . | nindent 2 }}
{{- end }}
