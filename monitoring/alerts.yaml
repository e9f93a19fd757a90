# Prometheus rules for one Rayloom app, whose scrape job is named rayloom.
# They take the `max` over targets, because every target has the whole app's totals.
groups:
  - name: rayloom
    rules:
      - alert: RayloomDown
        expr: max(up{job="rayloom"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No proxy or ingress replica answers.
          description: Run `serve status` on the cluster, or read the log of `rayloom serve`.

      - alert: RayloomModelHasNoEngine
        expr: >-
          max by (model_name) (vllm:num_requests_running)
          unless max by (model_name) (rayloom:replicas{deployment="Engine"} > 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} has no engine that takes work."
          description: The log says why an engine cannot start. Or it may be waiting for a GPU.

      - alert: RayloomRequestsFail
        expr: >-
          sum by (model_name) (max by (model_name, status)
          (rate(rayloom:request_errors_total{status=~"5.."}[5m]))) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than three requests a minute fail through no fault of their clients.
          description: The log has the id and the cause of each.

      - alert: RayloomRefusesRequests
        expr: max by (model_name) (rate(rayloom:request_errors_total{status="429"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The queue is full, and requests get 429.
          description: Add engines, or raise engine_max_replicas.

      - alert: RayloomSlowFirstToken
        expr: >-
          histogram_quantile(0.95, max by (model_name, le)
          (rate(vllm:time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 waits over 5 s for its first token from {{ $labels.model_name }}.
          description: If requests are waiting in the queue, add engines.

      - alert: RayloomKVCacheTooSmall
        expr: max by (model_name) (rate(vllm:num_preemptions_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model_name }} keep being preempted and computed again.
          description: Add engines, lower max_num_seqs, or set kv_cache_dtype to fp8.

      - alert: RayloomShortOfReplicas
        expr: max by (model_name, deployment) (rayloom:short_of_replicas) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A replica of {{ $labels.deployment }} for {{ $labels.model_name }} does not start.
          description: The server's log has the cause, after "is short of replicas".

      - alert: RayloomSlowKernel
        expr: max by (model_name, part) (rayloom:engine_fallbacks) > 0
        labels: {severity: warning}
        annotations:
          summary: An engine of {{ $labels.model_name }} runs without {{ $labels.part }}.
          description: Answers are right, but slower. `rayloom check` on that machine gives the cause.
