{{- /* What an earlier install made is kept, so an upgrade locks nobody out. */}}
{{- $name := include "rollpool.name" . }}
{{- $security := .Values.security }}
{{- if not (or $security.insecure $security.tlsSecret) }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (print $name "-tls")).data }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}-tls
  labels: {{- include "rollpool.labels" (list .) | nindent 4 }}
{{- if $kept }}
data: {{ toJson $kept }}
{{- else }}
{{- $authority := genCA (print $name "-authority") 3650 }}
{{- $issued := genSignedCert $security.serverName nil (list $security.serverName) 3650 $authority }}
data:
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $issued.Cert }}
  tls.key: {{ b64enc $issued.Key }}
{{- end }}
{{- end }}
{{- if not (or $security.insecure $security.tokensSecret) }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (print $name "-tokens")).data | default dict }}
{{- $roles := dict "service" "service" "operator" "operator" }}
{{- range $security.trainers }}
{{- if or (hasKey $roles .) (eq . "tokens.yaml") }}
{{- fail (printf "security.trainers has %q, which is taken" .) }}
{{- end }}
{{- $_ := set $roles . "trainer" }}
{{- end }}
{{- $entries := list }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-tokens
  labels: {{- include "rollpool.labels" (list .) | nindent 4 }}
data:
  {{- range $caller, $role := $roles }}
  {{- $token := get $kept $caller | b64dec | default (randAlphaNum 40) }}
  {{- $entries = append $entries (dict "name" $caller "role" $role "token" $token) }}
  {{ quote $caller }}: {{ b64enc $token }}
  {{- end }}
  tokens.yaml: {{ toJson $entries | b64enc }}
{{- end }}
