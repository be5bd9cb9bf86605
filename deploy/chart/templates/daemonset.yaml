apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "whydns.metadata" (list . "" .Release.Namespace) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "whydns.selector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        {{- include "whydns.selector" . | nindent 8 }}
      annotations:
        whydns/reader: {{ printf "%s-reader" .Release.Name | quote }}
        whydns/api-port: {{ .Values.api.port | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name | quote }}
      # The node is the agent's own network namespace; its pods are found through their processes.
      hostNetwork: true
      hostPID: true
      # The node's resolver, so that the agent never depends on cluster DNS.
      dnsPolicy: Default
      enableServiceLinks: false
      {{- range $key := list "tolerations" "nodeSelector" "affinity" "priorityClassName" "imagePullSecrets" }}
      {{- with index $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
        - name: agent
          image: {{ printf "%s:%v" .Values.image.repository .Values.image.tag | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - agent
            - --metrics-addr=:{{ .Values.metrics.port }}
            - --api-port={{ .Values.api.port }}
            - --reader={{ .Release.Namespace }}/{{ .Release.Name }}-reader
            {{- range $flag, $value := dict "api-server" .Values.apiServer "dns-service" .Values.dnsService "group-by" .Values.groupBy "allow-nameserver" (join "," .Values.allowNameservers) }}
            {{- if $value }}
            - {{ printf "--%s=%s" $flag $value | quote }}
            {{- end }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            - name: WHYDNS_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: metrics
              containerPort: {{ .Values.metrics.port }}
          startupProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 30
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: metrics
            timeoutSeconds: 5
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
