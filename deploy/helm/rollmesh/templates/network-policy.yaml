{{- if .Values.networkPolicy.enabled -}}
# Egress stays open: the model comes from a hub, and a reward may call out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "rollmesh.metadata" (list . "mesh") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "rollmesh.meshLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "rollmesh.meshLabels" . | nindent 14 }}
      ports: [{ port: 50051, endPort: 50054 }]
    {{- with .Values.networkPolicy.clients }}
    - from: {{ toJson . }}
      ports: [{ port: 50051, endPort: 50053 }]
    {{- end }}
    {{- with .Values.networkPolicy.monitoring }}
    - from: {{ toJson . }}
      ports: [{ port: 9100 }]
    {{- end }}
---
# torch.distributed picks ports of its own, and authenticates nobody.
{{- $ranks := dict "key" "app.kubernetes.io/component" "operator" "In" "values" (list "trainer") }}
{{- if .Values.rollout.broadcast }}
{{- $_ := set $ranks "values" (list "trainer" "rollout") }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "rollmesh.metadata" (list . "ranks") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "rollmesh.meshLabels" . | nindent 6 }}
    matchExpressions: [{{ toJson $ranks }}]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "rollmesh.meshLabels" . | nindent 14 }}
            matchExpressions: [{{ toJson $ranks }}]
{{- end }}
