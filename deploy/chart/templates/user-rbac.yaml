# It has no permissions. Agents serve whoever can get a token for it.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "whydns.metadata" (list . "-reader" .Release.Namespace) | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "whydns.metadata" (list . "-user" .Release.Namespace) | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [{{ printf "%s-reader" .Release.Name | quote }}]
    verbs: [create]
---
# To find agents, DNS pods, node groups and the node of a pod, to check the DNS Service, and to
# compare a pod's failures with Services and NetworkPolicies.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "whydns.metadata" (list . "-user" "") | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [services]
    verbs: [list]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
{{- if .Values.users }}
{{- range $kind, $namespace := dict "ClusterRole" "" "Role" .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- include "whydns.metadata" (list $ "-user" $namespace) | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ printf "%s-user" $.Release.Name | quote }}
subjects:
  {{- toYaml $.Values.users | nindent 2 }}
{{- end }}
{{- end }}
