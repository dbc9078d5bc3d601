{{- if not .Values.security.bearerTokenSecret }}
{{- $kept := lookup "v1" "Secret" .Release.Namespace (include "rollmesh.tokenSecret" .) -}}
apiVersion: v1
kind: Secret
metadata: {{- include "rollmesh.metadata" (list . "token") | nindent 2 }}
data:
  token: {{ dig "data" "token" (randAlphaNum 48 | b64enc) $kept | quote }}
{{- end }}
