{{- if .Values.alerts.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "whydns.metadata" (list . "" .Release.Namespace) | nindent 2 }}
    {{- with include "whydns.monitoringLabels" (list . .Values.alerts.labels) }}
    {{- . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "https://whydns.example/docs/" (printf "%s/" (trimSuffix "/" .Values.alerts.docsURL)) | fromYaml | toYaml | nindent 2 }}
{{- end }}
