{{- if .Values.driver.enabled }}
{{- $pod := include "rollmesh.pod" (dict "root" . "service" "driver" "args" list) -}}
{{ include "rollmesh.job" (dict "root" . "service" "driver" "pod" $pod "count" 1) }}
{{- end }}
