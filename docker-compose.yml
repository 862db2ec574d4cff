# Tailrace on a CPU, with its dashboard and traces. docs/deployment.md explains it.
name: tailrace

services:
  tailrace:
    build: .
    image: tailrace:cpu
    pull_policy: build
    environment:
      TAILRACE_MODEL: ${TAILRACE_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      TAILRACE_API_KEY:
      VLLM_API_KEY:
      # The container listens on every interface, where Host is checked only if this is set.
      TAILRACE_ALLOWED_HOSTS: tailrace,${TAILRACE_ALLOWED_HOSTS:-}
      HF_TOKEN:
      OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318
    env_file:
      - path: .env  # any other TAILRACE_* or OTEL_* variable
        required: false
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["cache:/cache"]
    init: true
    stop_grace_period: 45s  # --drain-timeout, and then time to send the last spans
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:  # anyone who reaches the port may look, and nobody may log in
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tailrace.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
    restart: unless-stopped

  jaeger:
    image: jaegertracing/jaeger:2.10.0
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0  # within the compose network
    ports: ["127.0.0.1:16686:16686"]
    restart: unless-stopped

volumes:
  cache:
  prometheus:
