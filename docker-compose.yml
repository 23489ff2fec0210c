# `framequeue init` writes the .env that this needs. See docs/deploy.md.
name: framequeue

x-confined: &confined
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: { max-size: 50m, max-file: "5" }

x-variables: &variables
  FRAMEQUEUE_REDIS_URL: redis://:${VALKEY_PASSWORD:?run `framequeue init` first}@valkey:6379/0
  FRAMEQUEUE_CATALOG: ${CATALOG:+/etc/framequeue/tasks/${CATALOG}}
  FRAMEQUEUE_LOG_FORMAT: json
  FRAMEQUEUE_HEALTH_FOLDER: /tmp/health
  FRAMEQUEUE_KEY: "" # Only the API gets it.

x-role: &role
  <<: *confined
  env_file: .env
  environment: *variables
  volumes:
    - &tasks ./tasks:/etc/framequeue/tasks:ro
    - &weights ${WEIGHTS:-./weights}:/models:ro # The API notes their digest in a batch's output.
  depends_on:
    valkey: { condition: service_healthy }
    seaweedfs: { condition: service_healthy, required: false }

x-pulse: &pulse
  test: [CMD, framequeue, health]
  interval: 15s
  timeout: 10s
  start_period: 30s

x-worker: &worker
  <<: *role
  volumes: [*tasks, *weights, "models:/home/framequeue/.cache"]
  # The first start downloads the weights, and tunes or compiles them.
  healthcheck: { <<: *pulse, start_period: 2h }
  stop_grace_period: 110s

services:
  api:
    <<: *role
    build: { context: ., dockerfile: api/Dockerfile }
    command: [api, --host, 0.0.0.0, --port, "8000"]
    environment:
      <<: *variables
      FRAMEQUEUE_KEY: ${FRAMEQUEUE_KEY:?run `framequeue init` first}
    ports: ["${BIND_ADDRESS:-127.0.0.1}:${API_PORT:-8000}:8000"]
    healthcheck:
      <<: *pulse
      test: [CMD, framequeue, health, --port, "8000"]

  dispatcher:
    <<: *role
    build: { context: ., dockerfile: api/Dockerfile }
    command: [dispatcher]
    healthcheck: *pulse
    stop_grace_period: 30s

  worker:
    <<: *worker
    build: { context: ., dockerfile: workers/cpu.Dockerfile }
    command: [worker, --model, "${CPU_MODEL:-siglip2-base}", --device, cpu]
    deploy: { replicas: "${CPU_WORKERS:-1}" }

  worker-gpu:
    <<: *worker
    profiles: [gpu]
    build: { context: ., dockerfile: workers/cuda.Dockerfile }
    command: [worker, --model, "${GPU_MODEL:-siglip2-base}", --device, "${GPU_DEVICE:-cuda}"]
    environment:
      <<: *variables
      FRAMEQUEUE_CATALOG: /etc/framequeue/tasks/${CATALOG:-gpu.toml}
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

  worker-neuron:
    <<: *worker
    profiles: [neuron]
    build: { context: ., dockerfile: workers/neuron.Dockerfile }
    command: [worker, --model, "${NEURON_MODEL:-siglip2-base}", --device, "${NEURON_DEVICE:-neuron:0-1}"]
    environment:
      <<: *variables
      FRAMEQUEUE_CATALOG: /etc/framequeue/tasks/${CATALOG:-neuron.toml}
    # The driver opens its devices to every user, and needs no capability for inference.
    devices: ["/dev/neuron0:/dev/neuron0"]

  valkey:
    <<: *confined
    image: valkey/valkey:9.1.0-alpine
    user: valkey
    entrypoint: [valkey-server]
    command:
      - --bind
      - 0.0.0.0
      - --port
      - "6379"
      - --dir
      - /data
      - --requirepass
      - ${VALKEY_PASSWORD}
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --save
      - ""
      - --maxmemory
      - ${VALKEY_MEMORY:-4gb}
      - --maxmemory-policy
      - noeviction
      - --hash-max-listpack-value
      - "512"
    environment:
      REDISCLI_AUTH: ${VALKEY_PASSWORD}
    volumes: ["valkey:/data"]
    healthcheck:
      test: [CMD, valkey-cli, -p, "6379", -e, dbsize] # Refused until the data is loaded.
      interval: 5s
      start_period: 5m

  seaweedfs:
    <<: *confined
    image: chrislusf/seaweedfs:4.18
    user: seaweed
    # No option of SeaweedFS syncs an S3 upload, its index or the filer's database. So the kernel is told to: it syncs
    # every write to a file with the attribute S, which new files take from their folder.
    entrypoint:
      - sh
      - -c
      - |
        chattr -R +S /data
        rm -f /data/.probe && touch /data/.probe || exit
        if ! lsattr /data/.probe | grep -q '^[^ ]*S' && [ "$$SEAWEEDFS_MAY_FORGET" != true ]; then
          echo "this volume cannot sync every write, so a power cut would lose accepted uploads;" \
            "put it on ext4 or XFS, or set SEAWEEDFS_MAY_FORGET=true in .env" >&2
          exit 1
        fi
        exec weed "$$@"
      - weed
    command:
      - server
      - -dir=/data
      # Only the S3 gateway checks credentials, so the other parts listen inside the container alone.
      - -ip=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -filer.port=8888
      - -master.port=9333
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.port=8080
      # Each bucket takes seven, which start empty. Counted from the free disk, a small one would have room for none.
      - -volume.max=10000
      - -volume.preStopSeconds=0
    environment:
      AWS_ACCESS_KEY_ID: framequeue-store
      AWS_SECRET_ACCESS_KEY: ${SEAWEEDFS_SECRET:?run `framequeue init` first}
      SEAWEEDFS_MAY_FORGET: ${SEAWEEDFS_MAY_FORGET:-false}
    ports: ["${BIND_ADDRESS:-127.0.0.1}:${S3_PORT:-8333}:8333"]
    volumes: ["seaweedfs:/data"]
    deploy: { replicas: "${SEAWEEDFS_REPLICAS:-1}" }
    healthcheck:
      # The first check makes the bucket.
      test: >-
        bucket=http://127.0.0.1:8888/buckets/framequeue/;
        { curl -fs -o /dev/null $$bucket || curl -fs -X POST $$bucket; } && curl -fs http://127.0.0.1:8333/healthz
      interval: 5s
      start_period: 2m

volumes:
  valkey:
  seaweedfs:
  models:
