groups:
  - name: tailrace
    rules:
      - alert: TailraceDown
        # Under Kubernetes the job's name is the cluster's own, and the pod's label becomes `app`.
        expr: up{job="tailrace"} == 0 or up{app="tailrace"} == 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read its log."

      # One poisonous request costs three restarts, and needs nobody.
      - alert: TailraceWorkersKeepFailing
        expr: increase(tailrace:worker_restarts_total[15m]) > 4
        labels: {severity: page}
        annotations:
          summary: "The workers of {{ $labels.instance }} keep failing. Check the GPUs and memory."

      - alert: TailraceStalled
        expr: >
          tailrace:num_requests_running + tailrace:num_requests_waiting > 0
          and rate(tailrace:generation_tokens_total[2m]) + rate(tailrace:prompt_tokens_total[2m]) == 0
        for: 3m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.instance }} has requests, but makes no progress. Read its log."

      - alert: TailraceOverloaded
        expr: >
          histogram_quantile(0.9,
            sum by (model_name, le) (rate(tailrace:request_queue_time_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: page}
        annotations:
          summary: "Requests for {{ $labels.model_name }} queue for over 10 s. Add replicas."
