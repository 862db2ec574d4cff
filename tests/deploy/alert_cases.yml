# For `promtool test rules`. The instance `well` is busy, and met one poisonous request.
rule_files: [../../deploy/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="tailrace", instance="well"}', values: 1x20}
      - {series: 'up{job="tailrace", instance="ill"}', values: 1x5 0x15}
      - {series: 'up{job="kubernetes-pods", app="tailrace", instance="pod"}', values: 1x5 0x15}
      - {series: 'up{job="kubernetes-pods", app="other", instance="other"}', values: 0x20}
      - {series: 'tailrace:worker_restarts_total{instance="well"}', values: 0x10 3x10}
      - {series: 'tailrace:worker_restarts_total{instance="ill"}', values: 0+1x20}
      - {series: 'tailrace:num_requests_running{instance="well"}', values: 4x20}
      - {series: 'tailrace:num_requests_running{instance="idle"}', values: 0x20}
      - {series: 'tailrace:num_requests_running{instance="ill"}', values: 0x20}
      - {series: 'tailrace:num_requests_waiting{instance="well"}', values: 0x20}
      - {series: 'tailrace:num_requests_waiting{instance="idle"}', values: 0x20}
      - {series: 'tailrace:num_requests_waiting{instance="ill"}', values: 4x20}
      - {series: 'tailrace:generation_tokens_total{instance="well"}', values: 0+99x20}
      - {series: 'tailrace:generation_tokens_total{instance="idle"}', values: 7x20}
      - {series: 'tailrace:generation_tokens_total{instance="ill"}', values: 7x20}
      - {series: 'tailrace:prompt_tokens_total{instance="well"}', values: 7x20}
      - {series: 'tailrace:prompt_tokens_total{instance="idle"}', values: 7x20}
      - {series: 'tailrace:prompt_tokens_total{instance="ill"}', values: 7x20}
      - {series: 'tailrace:request_queue_time_seconds_bucket{model_name="well", le="10.0"}', values: 0+19x20}
      - {series: 'tailrace:request_queue_time_seconds_bucket{model_name="well", le="20.0"}', values: 0+20x20}
      - {series: 'tailrace:request_queue_time_seconds_bucket{model_name="well", le="+Inf"}', values: 0+20x20}
      - {series: 'tailrace:request_queue_time_seconds_bucket{model_name="ill", le="10.0"}', values: 0+10x20}
      - {series: 'tailrace:request_queue_time_seconds_bucket{model_name="ill", le="20.0"}', values: 0+20x20}
      - {series: 'tailrace:request_queue_time_seconds_bucket{model_name="ill", le="+Inf"}', values: 0+20x20}
    promql_expr_test:
      - expr: count by (alertname, instance, model_name) (ALERTS{alertstate="firing"})
        eval_time: 3m
        exp_samples: []
      - expr: count by (alertname, instance, model_name) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="TailraceDown", instance="ill"}', value: 1}
          - {labels: '{alertname="TailraceDown", instance="pod"}', value: 1}
          - {labels: '{alertname="TailraceWorkersKeepFailing", instance="ill"}', value: 1}
          - {labels: '{alertname="TailraceStalled", instance="ill"}', value: 1}
          - {labels: '{alertname="TailraceOverloaded", model_name="ill"}', value: 1}
