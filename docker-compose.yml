# `docker compose up` serves the demo; `DATA=/path/to/shards docker compose up` serves a folder.
# Every port is on the host's loopback, and SHARDSERVE_TOKEN, if it is set, guards every server.
#
#   (always)               :8000  one server
#   --profile replicas     :8080  two more, behind nginx
#   --profile s3           :8081  the same shards, copied to an S3 store and served from there
#   --profile prometheus   :9090  the metrics of them all
name: shardserve

x-environment: &environment
  DATA: ${DATA:-}
  SHARDSERVE_TOKEN: ${SHARDSERVE_TOKEN:-}
  SHARDSERVE_NO_AUTH: "1" # A token, if there is one, is still demanded.

x-keys: &keys
  AWS_ACCESS_KEY_ID: ${STORE_KEY:-shardserve}
  AWS_SECRET_ACCESS_KEY: ${STORE_SECRET:-shardserve-secret}

x-server: &server
  build: .
  entrypoint: [sh, -c]
  command: ['if [ -n "$$DATA" ]; then exec shardserve serve /data; else exec shardserve demo; fi']
  environment: *environment
  volumes:
    - &data
      type: bind
      source: ${DATA:-./deploy} # Without DATA, nothing reads it.
      target: /data
      read_only: true
      bind: { create_host_path: false }
    - cache:/cache
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  shardserve:
    <<: *server
    ports: ["127.0.0.1:${PORT:-8000}:8000"]

  replica-1: &replica
    <<: *server
    profiles: [replicas]
  replica-2: *replica

  nginx:
    profiles: [replicas]
    image: nginx:1.28-alpine
    depends_on: # nginx looks their addresses up once, so it restarts with them.
      replica-1: { condition: service_healthy, restart: true }
      replica-2: { condition: service_healthy, restart: true }
    volumes:
      - ./deploy/nginx/plain.conf:/etc/nginx/conf.d/default.conf:ro
      - ./deploy/nginx/streaming.conf:/etc/nginx/streaming.conf:ro
    ports: ["127.0.0.1:8080:8080"]

  store:
    profiles: [s3]
    image: chrislusf/seaweedfs:4.18
    entrypoint: [weed, server, -s3, -dir=/store, -ip=store]
    command: [-master.telemetry=false, -master.volumeSizeLimitMB=1024, -volume.max=0]
    environment: *keys
    volumes: ["store:/store"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://store:8333/healthz"]
      interval: 2s
      start_period: 60s

  upload:
    profiles: [s3]
    image: rclone/rclone:1.73
    depends_on:
      store: { condition: service_healthy }
      shardserve: { condition: service_healthy } # By then it has written the demo.
    entrypoint: [sh, -c]
    command:
      - |
        if [ -n "$$DATA" ]; then from=/data; else from=/cache/demo-v1/shapes; fi
        exec rclone sync --copy-links "$$from" :s3:shards
    environment:
      <<: *keys
      DATA: ${DATA:-}
      RCLONE_S3_PROVIDER: SeaweedFS
      RCLONE_S3_ENDPOINT: http://store:8333
      RCLONE_S3_ENV_AUTH: "true"
    volumes: [*data, "cache:/cache:ro"]

  from-s3:
    <<: *server
    profiles: [s3]
    depends_on:
      upload: { condition: service_completed_successfully }
    entrypoint: [shardserve]
    command: [serve, "s3://shards"]
    environment:
      <<: [*environment, *keys]
      AWS_ENDPOINT_URL: http://store:8333
      AWS_REGION: us-east-1
    volumes: ["s3-cache:/cache"]
    ports: ["127.0.0.1:8081:8000"]

  prometheus:
    profiles: [prometheus]
    image: prom/prometheus:v3.5.0
    entrypoint: [sh, -c]
    command:
      - |
        printf %s "$${SHARDSERVE_TOKEN:-none}" >/tmp/token
        exec prometheus --config.file=/etc/prometheus/prometheus.yml --storage.tsdb.path=/prometheus
    environment:
      SHARDSERVE_TOKEN: ${SHARDSERVE_TOKEN:-}
    volumes:
      - ./deploy/prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - metrics:/prometheus
    ports: ["127.0.0.1:9090:9090"]

volumes:
  cache:
  metrics:
  s3-cache:
  store:
