{{- if not .Values.weights.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "rollpool.name" . }}-weights
  labels: {{- include "rollpool.labels" (list .) | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep # trainers' checkpoints are on it
spec:
  accessModes: [ReadWriteMany]
  {{- with .Values.weights.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources: {requests: {storage: {{ quote .Values.weights.size }}}}
{{- end }}
