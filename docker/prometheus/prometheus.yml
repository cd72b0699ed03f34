global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: skysift
    static_configs:
      - targets: ["inference:9100", "selection:9100", "trainer:9100"]
