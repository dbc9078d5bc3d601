{{- if .Values.podMonitor.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "rollmesh.name" . }}
  labels: {{- include "rollmesh.meshLabels" . | fromYaml | merge (deepCopy .Values.podMonitor.labels) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "rollmesh.meshLabels" . | nindent 6 }}
  jobLabel: app.kubernetes.io/component
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - { targetLabel: mesh, replacement: "{{ .Release.Namespace }}/{{ .Release.Name }}" }
{{- end }}
