{{- range $component := list "pool-manager" "dispatcher" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "rollpool.name" $ }}-{{ $component }}
  labels: {{- include "rollpool.labels" (list $ $component) | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "rollpool.labels" (list $ $component) | nindent 6 }}
{{- end }}
