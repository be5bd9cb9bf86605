# Prometheus alert rules for whydns: one for each cause, and one for an agent that is blind or absent.
# They expect the agents' job to be called whydns. Put the address of your copy of the docs in front
# of each runbook_url, or use the chart's docsURL.
groups:
  - name: whydns
    rules:
      - alert: WhydnsWrongNameserver
        expr: count by (kind, reason) (whydns_findings{kind="wrong_nameserver"})
        for: 15s
        labels:
          severity: critical
        annotations:
          summary: Pods were given the wrong nameserver
          description: Seen on {{ $value }} of the nodes. Run `whydns status` for the cause and the next step.
          runbook_url: docs/findings.md#wrong_nameserver
      - alert: WhydnsPathBlocked
        expr: count by (kind, reason) (whydns_findings{kind="path_blocked"})
        for: 15s
        labels:
          severity: critical
        annotations:
          summary: Queries to a DNS backend are never answered; a security group or network ACL is likely
          description: Seen on {{ $value }} of the nodes. Run `whydns status` for the cause and the next step.
          runbook_url: docs/findings.md#path_blocked
      - alert: WhydnsServiceNotProgrammed
        expr: count by (kind, reason) (whydns_findings{kind="service_not_programmed"})
        for: 15s
        labels:
          severity: critical
        annotations:
          summary: Queries leave nodes still addressed to the DNS Service
          description: Seen on {{ $value }} of the nodes. Run `whydns status` for the cause and the next step.
          runbook_url: docs/findings.md#service_not_programmed
      - alert: WhydnsResolverUnavailable
        expr: count by (kind, reason) (whydns_findings{kind="resolver_unavailable"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: A resolver is absent, overloaded or silent
          description: Seen on {{ $value }} of the nodes. Run `whydns status` for the cause and the next step.
          runbook_url: docs/findings.md#resolver_unavailable
      - alert: WhydnsDroppedOnNode
        expr: count by (kind, reason) (whydns_findings{kind="dropped_on_node"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Nodes' kernels drop DNS packets
          description: Seen on {{ $value }} of the nodes. Run `whydns status` for the cause and the next step.
          runbook_url: docs/findings.md#dropped_on_node
      - alert: WhydnsStaleBackend
        expr: count by (kind, reason) (whydns_findings{kind="stale_backend"})
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Queries still go to a DNS pod that has gone
          description: Seen on {{ $value }} of the nodes. Run `whydns status` for the cause and the next step.
          runbook_url: docs/findings.md#stale_backend
      - alert: WhydnsBadReply
        expr: count by (kind, reason) (whydns_findings{kind="bad_reply"})
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Clients get replies that they cannot use
          description: Seen on {{ $value }} of the nodes. Run `whydns status` for the cause and the next step.
          runbook_url: docs/findings.md#bad_reply
      - alert: WhydnsAllowanceExceeded
        expr: count by (kind, reason) (whydns_findings{kind="allowance_exceeded"})
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: DNS is lost while an EC2 network allowance is exceeded
          description: Seen on {{ $value }} of the nodes. Run `whydns status` for the cause and the next step.
          runbook_url: docs/findings.md#allowance_exceeded
      - alert: WhydnsLostInNetwork
        expr: count by (kind, reason) (whydns_findings{kind="lost_in_network"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Some queries are lost between nodes
          description: Seen on {{ $value }} of the nodes. Run `whydns status` for the cause and the next step.
          runbook_url: docs/findings.md#lost_in_network
      - alert: WhydnsSlowResolver
        expr: count by (kind, reason) (whydns_findings{kind="slow_resolver"})
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A resolver answers after the timeout
          description: Seen on {{ $value }} of the nodes. Run `whydns status` for the cause and the next step.
          runbook_url: docs/findings.md#slow_resolver
      - alert: WhydnsErrorAnswer
        expr: count by (kind, reason) (whydns_findings{kind="error_answer"})
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Resolvers answer with errors
          description: Seen on {{ $value }} of the nodes. Run `whydns status` for the cause and the next step.
          runbook_url: docs/findings.md#error_answer
      - alert: WhydnsBlind
        expr: >-
          count by (reason) (
            whydns_findings{kind="blind_spot", reason=~"no_drop_tracing|pod_side_hidden|interface_unattached|netkit|capture_loss"}
            or label_replace(up{job="whydns"} == 0 or absent(up{job="whydns"}), "reason", "agent_absent", "", "")
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: DNS can fail unseen ({{ $labels.reason }})
          description: Seen on {{ $value }} of the nodes. `whydns status` lists them.
          runbook_url: docs/findings.md#blind_spot
