apiVersion: apps/v1
kind: Deployment
metadata: { name: api }
spec:
  replicas: 2
  selector:
    matchLabels: { app: api }
  template:
    metadata:
      labels: { app: api }
    spec:
      containers:
        - name: framequeue
          image: framequeue-api
          args: [api, --host, 0.0.0.0, --port, "8000"]
          env:
            - name: FRAMEQUEUE_KEY
              valueFrom:
                secretKeyRef: { name: framequeue-keys, key: operator }
          ports: [{ name: http, containerPort: 8000 }]
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 8
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 8
            failureThreshold: 6
          resources:
            requests: { cpu: 500m, memory: 512Mi }
---
apiVersion: v1
kind: Service
metadata:
  name: api
  labels: { app: api }
spec:
  selector: { app: api }
  ports: [{ name: http, port: 8000, targetPort: http }]
