{{- $args := list "--run-dir=/state" "--resume" (.Values.driver.enabled | ternary "--holds" "--no-holds") -}}
# A StatefulSet never runs two of its pod, so the ledger has one writer.
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "rollmesh.metadata" (list . "staleness") | nindent 2 }}
spec:
  serviceName: {{ include "rollmesh.name" . }}-staleness
  replicas: 1
  # Otherwise an upgrade cannot replace a pod that a bad config keeps from starting.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "rollmesh.labels" (list . "staleness") | nindent 6 }}
  template: {{- include "rollmesh.pod" (dict "root" . "service" "staleness" "args" $args) | nindent 4 }}
