{{/* The commands find agents by the first of these labels. */}}
{{- define "whydns.selector" -}}
app.kubernetes.io/name: whydns
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The metadata of an object. Takes the root, a suffix for the name, and a namespace or "". */}}
{{- define "whydns.metadata" -}}
{{- $root := index . 0 -}}
name: {{ printf "%s%s" $root.Release.Name (index . 1) | quote }}
{{- with index . 2 }}
namespace: {{ . | quote }}
{{- end }}
labels:
  {{- include "whydns.selector" $root | nindent 2 }}
{{- end }}

{{- define "whydns.dnsNamespace" -}}
{{ .Values.dnsService | trim | lower | default "kube-system/" | splitList "/" | first }}
{{- end }}
