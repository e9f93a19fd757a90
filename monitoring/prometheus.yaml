# Scrapes a Rayloom on this machine: prometheus --config.file=monitoring/prometheus.yaml
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  - job_name: rayloom
    # Any address gives the whole app's totals. On a cluster, name the load balancer.
    static_configs:
      - targets: ["127.0.0.1:8000"]
    # If the server has keys, usage by key needs an admin key. All else comes without one.
    # authorization: {credentials_file: /etc/prometheus/rayloom-admin-key}
