{{- $self := list . "dispatcher" }}
{{- $hostPort := int .Values.dispatcher.hostPort }}
# It has no Service: clients get the dispatchers' addresses from the pool-manager.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "rollpool.name" . }}-dispatcher
  labels: {{- include "rollpool.labels" $self | nindent 4 }}
spec:
  replicas: {{ .Values.dispatcher.replicas }}
  minReadySeconds: 10 # clients learn of a new dispatcher before the next old one goes
  {{- if $hostPort }}
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- end }}
  selector:
    matchLabels: {{- include "rollpool.labels" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "rollpool.labels" $self | nindent 8 }}
      annotations:
        checksum/trainers: {{ toJson .Values.security.trainers | sha256sum | quote }}
    spec:
      {{- include "rollpool.pod" (list . 2000) | nindent 6 }}
      {{- include "rollpool.spread" $self | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: dispatcher
          image: {{ quote .Values.images.dispatcher }}
          {{- include "rollpool.container" true | nindent 10 }}
          {{- include "rollpool.probes" . | nindent 10 }}
          args:
            - --listen=0.0.0.0:7401
            - --advertise={{ if $hostPort }}$(HOST_IP):{{ $hostPort }}{{ else }}$(POD_IP):7401{{ end }}
            - --pool-manager={{ include "rollpool.poolManagers" . }}
          env:
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            {{- include "rollpool.redisEnv" . | nindent 12 }}
            {{- include "rollpool.env" . | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 7401{{ if $hostPort }}, hostPort: {{ $hostPort }}{{ end }}}
            - {name: metrics, containerPort: 9400}
          resources: {{ toJson .Values.dispatcher.resources }}
          volumeMounts: {{- include "rollpool.mounts" . | nindent 12 }}
      volumes: {{- include "rollpool.volumes" . | nindent 8 }}
