groups:
  - name: towpath
    rules:
      - alert: TowpathControllerDown
        # Every leader has this series. `up` has none until discovery, which needs a leader, works.
        expr: absent(towpath_subscribers)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No leader answers Prometheus. Without one, traffic goes on but nothing changes.
      - alert: TowpathStoreRefusesWrites
        expr: increase(towpath_store_failures_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The controller cannot store changes. `towpath status` names the cause.
      - alert: TowpathNodeDown
        expr: towpath_node_up + towpath_node_draining < 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.node }} does not report. Restart it, or forget the node.
      - alert: TowpathProxyNotHealthy
        expr: abs(towpath_proxy_status - 2) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The proxy on {{ $labels.node }} is STARTING or UNHEALTHY. Run `towpath doctor`.
      - alert: TowpathGatewayDown
        expr: towpath_gateway_workers < 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No gateway runs on {{ $labels.node }}, so it serves no model. `towpath status` says why.
      - alert: TowpathAgentCannotSave
        expr: towpath_agent_state_saved < 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.node }} cannot write its state. Check its disk.
      - alert: TowpathAppBlocked
        expr: towpath_app_blocked > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.app }} cannot go on until somebody acts. `towpath status` says why."
      - alert: TowpathAppRolledBack
        expr: towpath_app_rolled_back > 0
        labels: {severity: warning}
        annotations:
          summary: The last change to {{ $labels.app }} failed, and was rolled back.
      - alert: TowpathAppLacksReplicas
        expr: >-
          max by (app) (towpath_replicas_desired)
          - max by (app) (towpath_replicas{state="RUNNING"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.app }} has fewer running replicas than it should."
      - alert: TowpathAppErrors
        expr: >-
          sum by (app) (rate(towpath_app_responses_total{class="5xx"}[5m]))
          / sum by (app) (rate(towpath_app_responses_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the answers of {{ $labels.app }} are errors.
      - alert: TowpathAppQueues
        expr: sum by (app) (min_over_time(towpath_app_waiting_requests[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.app }} always wait. Add replicas, or raise its limit.
      - alert: TowpathAppWaitsForRoom
        expr: towpath_app_waiting_for_room > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: No node has room for {{ $labels.app }}. `towpath status` says what is in the way.
      - alert: TowpathAppOftenEvicted
        expr: increase(towpath_app_evictions_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.app }} keeps losing its GPU to other apps. Add GPUs, or raise min_uptime."
      - alert: TowpathGpuUsedByOthers
        expr: towpath_gpu_foreign_bytes / towpath_gpu_memory_bytes > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Other programs take over a quarter of GPU {{ $labels.gpu }} on {{ $labels.node }}.
      - alert: TowpathTokensNotCounted
        expr: >-
          sum by (model) (rate(towpath_model_estimated_requests_total[15m]))
          / sum by (model) (rate(towpath_model_requests_total[15m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most replies of {{ $labels.model }} have no usage, so their tokens are only estimated.
      - alert: TowpathCertificateEndsSoon
        expr: towpath_certificate_end_seconds - time() < 1209600
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The certificate for {{ $labels.host }} on {{ $labels.node }} ends within two weeks.
      - alert: TowpathCertificateMissing
        expr: towpath_certificate_missing > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} lacks the certificate for {{ $labels.host }} that others have."
      - alert: TowpathJobFailed
        expr: towpath_job_failed > 0
        labels: {severity: warning}
        annotations:
          summary: The last run of {{ $labels.app }} failed. `towpath runs` and `towpath logs` say why.
