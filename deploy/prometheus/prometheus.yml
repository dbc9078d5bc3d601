global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# The dashboards and the alerts expect `job` to name the service. Where one Prometheus watches
# several runs, a label `mesh` tells them apart.
scrape_configs:
  - job_name: staleness
    static_configs: [{ targets: ["staleness:9100"] }]
  - job_name: router
    static_configs: [{ targets: ["router:9100"] }]
  - job_name: trainer
    static_configs: [{ targets: ["trainer:9100"] }]
  - job_name: driver
    static_configs: [{ targets: ["driver:9100"] }]
  - job_name: rollout
    # Compose gives the name one address for each replica.
    dns_sd_configs: [{ names: [rollout], type: A, port: 9100, refresh_interval: 5s }]
