{{- range list "staleness" "router" "trainer" }}
---
apiVersion: v1
kind: Service
metadata: {{- include "rollmesh.metadata" (list $ .) | nindent 2 }}
spec:
  selector: {{- include "rollmesh.labels" (list $ .) | nindent 4 }}
    {{- if eq . "trainer" }}
    batch.kubernetes.io/job-completion-index: "0"
    {{- end }}
  ports:
    - { name: grpc, port: {{ include "rollmesh.port" . }}, targetPort: grpc }
{{- end }}
