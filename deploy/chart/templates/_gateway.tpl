{{/* Empty if no gateway runs. An upgrade with --reuse-values has no `gateway` values at all. */}}
{{- define "rollpool.gatewayImage" -}}
{{- $images := .Values.images }}
{{- if int (dig "replicas" 2 (.Values.gateway | default dict)) }}
{{- $images.gateway | default (eq $images.dispatcher "rollpool/dispatcher:0.2.0" | ternary "rollpool/gateway:0.2.0" "") }}
{{- end }}
{{- end }}

{{- define "rollpool.gatewayUrl" -}}
{{- $scheme := .Values.security.insecure | ternary "http" "https" }}
{{- (.Values.gateway).url | default (printf "%s://%s-gateway.%s.svc:7403" $scheme (include "rollpool.name" .) .Release.Namespace) }}
{{- end }}

{{- define "rollpool.gatewayTlsSecret" -}}
{{ (.Values.gateway).tlsSecret | default (print (include "rollpool.name" .) "-gateway-tls") }}
{{- end }}
