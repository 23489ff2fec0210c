# One model. For another, copy this file and change the names, the model and the query.
apiVersion: apps/v1
kind: Deployment
metadata: { name: siglip2-base-gpu }
spec:
  # Old and new weights never serve together, so a new pod could not become ready beside an old one.
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: siglip2-base-gpu }
  template:
    metadata:
      labels: { app: siglip2-base-gpu }
    spec:
      terminationGracePeriodSeconds: 110
      tolerations: [{ key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }]
      containers:
        - name: framequeue
          image: framequeue-cuda
          args: [worker, --model, siglip2-base, --device, "cuda:0"]
          readinessProbe: &health
            exec: { command: [framequeue, health] }
            periodSeconds: 30
            timeoutSeconds: 10
          startupProbe: { <<: *health, failureThreshold: 240 } # Two hours, to download and to tune.
          livenessProbe: { <<: *health, failureThreshold: 30 } # Longer than the worker's own timeout for its model.
          resources:
            requests: { cpu: "6", memory: 12Gi } # Decoding is what keeps a GPU waiting.
            limits: { nvidia.com/gpu: 1 }
          volumeMounts: [{ name: models, mountPath: /home/framequeue/.cache }]
      volumes: [{ name: models, emptyDir: {} }]
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: { name: siglip2-base-gpu }
spec:
  scaleTargetRef: { name: siglip2-base-gpu }
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 15
  cooldownPeriod: 600
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring:9090
        # The second part keeps one worker for light traffic, which falls between scrapes.
        query: >-
          max(framequeue_workers_wanted{model="siglip2-base", hardware="cuda"}
          or sgn(rate(framequeue_jobs_total{model="siglip2-base", status="succeeded"}[2m])))
        threshold: "1"
        ignoreNullValues: "false" # Without metrics, keep the workers that there are.
