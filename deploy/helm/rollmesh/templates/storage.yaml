{{- range $service := list "staleness" "trainer" }}
{{- $own := get $.Values $service }}
{{- if not $own.storage.existingClaim }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "rollmesh.metadata" (list $ $service) | nindent 2 }}
  annotations:
    # The run outlives `helm uninstall`.
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ gt (int $own.nodes) 1 | ternary "ReadWriteMany" "ReadWriteOnce" }}]
  {{- with $own.storage.className }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests: { storage: {{ $own.storage.size | quote }} }
{{- end }}
{{- end }}
