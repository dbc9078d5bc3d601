{{- $name := include "rollmesh.name" . }}
{{- $nodes := int .Values.trainer.nodes }}
{{- $perNode := max 1 .Values.trainer.gpus }}
{{- $ranks := mul $nodes $perNode }}
{{- $args := list "--run-dir=/state" }}
{{- $pod := dict "root" . "service" "trainer" "args" $args "graceSeconds" (int .Values.trainer.checkpointSeconds) }}
{{- if gt $ranks 1 }}
{{- $job := dict "fieldRef" (dict "fieldPath" "metadata.labels['batch.kubernetes.io/job-name']") }}
{{- $index := dict "fieldRef" (dict "fieldPath" "metadata.annotations['batch.kubernetes.io/job-completion-index']") }}
{{- $_ := set $pod "env" (list (dict "name" "JOB_NAME" "valueFrom" $job) (dict "name" "NODE_RANK" "valueFrom" $index)) }}
{{- $_ := set $pod "subdomain" (printf "%s-trainer-nodes" $name) }}
{{- $_ := set $pod "command" (list "torchrun"
  (printf "--nnodes=%d" $nodes) (printf "--nproc-per-node=%d" $perNode) "--node-rank=$(NODE_RANK)"
  (printf "--master-addr=$(JOB_NAME)-0.%s-trainer-nodes" $name) "--master-port=29500"
  (printf "--shutdown-timeout=%d" $pod.graceSeconds) "--module" "rollmesh_cli") -}}
# Gives each node a name before it is ready, so that the others find the first.
apiVersion: v1
kind: Service
metadata: {{- include "rollmesh.metadata" (list . "trainer-nodes") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "rollmesh.labels" (list . "trainer") | nindent 4 }}
  ports: [{ name: rendezvous, port: 29500 }]
---
{{- end }}
{{ include "rollmesh.job" (dict "root" . "service" "trainer" "pod" (include "rollmesh.pod" $pod) "count" $nodes) }}
