# On the head of a Ray cluster whose nodes have Tailrace installed: serve deploy deploy/ray-serve.yaml
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # before you open it with 0.0.0.0, set TAILRACE_API_KEY for `ray start`
  port: 8000
logging_config:
  enable_access_log: false  # Tailrace logs each request itself
applications:
  - name: tailrace
    route_prefix: /
    import_path: tailrace.ray_serve:build
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: cuda
      max_num_seqs: 128  # a replica with this many requests passes new ones to the next
    deployments:
      - name: Replica
        autoscaling_config:
          min_replicas: 2
          max_replicas: 8
          target_ongoing_requests: 64
          upscale_delay_s: 15
          downscale_delay_s: 600
      - name: Gateway
        autoscaling_config:
          min_replicas: 1
          max_replicas: 16
          target_ongoing_requests: 32
