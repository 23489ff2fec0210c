apiVersion: apps/v1
kind: Deployment
metadata: { name: dispatcher }
spec:
  replicas: 2
  selector:
    matchLabels: { app: dispatcher }
  template:
    metadata:
      labels: { app: dispatcher }
    spec:
      containers:
        - name: framequeue
          image: framequeue-api
          args: [dispatcher]
          readinessProbe: &health
            exec: { command: [framequeue, health] }
            periodSeconds: 30
            timeoutSeconds: 10
          livenessProbe: { <<: *health, failureThreshold: 10 }
          resources:
            requests: { cpu: 500m, memory: 1Gi }
