apiVersion: 1
providers:
  - name: rollmesh
    type: file
    options:
      path: /etc/grafana/dashboards
