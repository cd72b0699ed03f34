apiVersion: 1
providers:
  - {name: Skysift, options: {path: /etc/grafana/dashboards}}
