{{- if not .Values.redis.urlSecret }}
{{- $name := print (include "rollpool.name" .) "-redis" }}
{{- $self := list . "redis" }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $password := get $kept "password" | b64dec | default (randAlphaNum 32) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "rollpool.labels" $self | nindent 4 }}
data:
  password: {{ b64enc $password }}
  redis.conf: {{ print "requirepass " $password "\n" | b64enc }}
  url: {{ print "redis://:" $password "@" $name "." .Release.Namespace ".svc:6379" | b64enc }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "rollpool.labels" $self | nindent 4 }}
spec:
  selector: {{- include "rollpool.labels" $self | nindent 4 }}
  ports: [{name: redis, port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "rollpool.labels" $self | nindent 4 }}
spec:
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- include "rollpool.labels" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "rollpool.labels" $self | nindent 8 }}
    spec:
      {{- include "rollpool.pod" (list . 999) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: redis
          image: {{ quote .Values.images.redis }}
          {{- include "rollpool.container" true | nindent 10 }}
          command: [redis-server, /etc/redis/redis.conf]
          args: [
            --bind, 0.0.0.0, --dir, /data, --appendonly, "yes", --save, "",
            --maxmemory, {{ quote .Values.redis.maxmemory }}, --maxmemory-policy, noeviction]
          ports: [{name: redis, containerPort: 6379}]
          readinessProbe: {tcpSocket: {port: 6379}, periodSeconds: 2}
          resources: {{ toJson .Values.redis.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/redis, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - name: config
          secret:
            secretName: {{ $name }}
            defaultMode: 288 # 0440
            items: [{key: redis.conf, path: redis.conf}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.redis.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ quote .Values.redis.size }}}}
{{- end }}
