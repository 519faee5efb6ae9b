apiVersion: 1
providers:
  - name: ctxstream
    folder: ctxstream
    type: file
    options:
      path: /etc/grafana/dashboards
