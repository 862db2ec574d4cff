global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: tailrace
    static_configs:
      - targets: ["tailrace:8000"]
