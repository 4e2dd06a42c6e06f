# `docker compose up` serves the demo; `DATA=/path/to/shards docker compose up` serves a folder.
services:
  shardserve:
    build: .
    entrypoint: ["sh", "-c"]
    command: ['if [ -n "$$DATA" ]; then exec shardserve serve /data; else exec shardserve demo; fi']
    environment:
      DATA: ${DATA:-}
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - ${DATA:-./docs}:/data:ro
      - cache:/cache

volumes:
  cache:
