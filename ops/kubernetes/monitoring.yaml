# For the Prometheus Operator.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: { name: api }
spec:
  selector:
    matchLabels: { app: api }
  endpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: { name: framequeue-keys, key: prometheus }
