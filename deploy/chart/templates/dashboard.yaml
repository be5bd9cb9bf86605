{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "whydns.metadata" (list . "-dashboard" .Release.Namespace) | nindent 2 }}
    {{- with .Values.dashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  whydns.json: |
    {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
