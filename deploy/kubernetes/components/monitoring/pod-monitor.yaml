apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ctxstream
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ctxstream
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: 15s
