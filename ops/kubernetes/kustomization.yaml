# Redis and S3 are outside. The Secret `framequeue` has their addresses and credentials: see docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: framequeue
resources: [api.yaml, dispatcher.yaml, worker-gpu.yaml, monitoring.yaml]
images:
  - { name: framequeue-api, newName: registry.example.com/framequeue-api, newTag: 0.6.0 }
  - { name: framequeue-cuda, newName: registry.example.com/framequeue-cuda, newTag: 0.6.0 }
configMapGenerator:
  - name: framequeue
    literals:
      - FRAMEQUEUE_CATALOG=/etc/framequeue/tasks/gpu.toml
      - FRAMEQUEUE_LOG_FORMAT=json
      - FRAMEQUEUE_HEALTH_FOLDER=/tmp/health
patches:
  - path: pod.yaml
    target: { kind: Deployment }
