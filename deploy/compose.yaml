# Rollpool on one machine with NVIDIA GPUs. Everything listens on the machine's loopback, so it
# needs no credentials, and a trainer reaches the dispatcher at the address that it advertises.
name: rollpool

x-service: &service
  network_mode: host
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# An optional folder for models and the config, which has the same path inside.
x-shared: &shared
  type: bind
  source: ${ROLLPOOL_SHARED:-/dev/null}
  target: ${ROLLPOOL_SHARED:-/mnt/unused}

# For a store in S3. A variable that is not set stays unset.
x-s3: &s3
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_REGION:
  AWS_ENDPOINT_URL:

services:
  redis:
    <<: *service
    image: redis:7.4
    user: redis
    command: >-
      redis-server --bind 127.0.0.1 --port 7399 --appendonly yes --maxmemory-policy noeviction
      --maxmemory 8gb --save ""
    volumes: ["redis:/data"]

  pool-manager:
    <<: *service
    image: rollpool/pool-manager:0.2.0
    build: {context: .., dockerfile: deploy/images/pool-manager.Dockerfile}
    depends_on: [redis]
    environment:
      <<: *s3
      ROLLPOOL_REDIS_URL: redis://127.0.0.1:7399
      ROLLPOOL_WEIGHTS_DIR: ${ROLLPOOL_S3:-/mnt/rollpool/store}
      ROLLPOOL_CONFIG:
      HF_TOKEN:
    command: ["--allow-path=${ROLLPOOL_SHARED:-/mnt/rollpool/shared}"]
    volumes: [*shared, "store:/mnt/rollpool/store"]

  dispatcher:
    <<: *service
    image: rollpool/dispatcher:0.2.0
    build: {context: .., dockerfile: deploy/images/dispatcher.Dockerfile}
    depends_on: [redis, pool-manager]
    environment:
      ROLLPOOL_REDIS_URL: redis://127.0.0.1:7399

  gateway:
    <<: *service
    image: rollpool/gateway:0.2.0
    build: {context: .., dockerfile: deploy/images/gateway.Dockerfile}
    depends_on: [redis, pool-manager]
    environment:
      ROLLPOOL_REDIS_URL: redis://127.0.0.1:7399
    stop_grace_period: 20s # it lets open calls end for 10 s

  sampler-agent:
    <<: *service
    image: rollpool/sampler-agent:0.2.0
    build: {context: .., dockerfile: deploy/images/sampler-agent.Dockerfile}
    depends_on: [pool-manager]
    environment:
      <<: *s3
      ROLLPOOL_NODE: node-0
      ROLLPOOL_WEIGHTS_CACHE_SIZE:
      HF_TOKEN:
    volumes: [*shared, "caches:/home/rollpool"]
    shm_size: 16gb # the ranks of one engine talk through shared memory
    ulimits: {memlock: -1} # NCCL pins host memory
    stop_grace_period: 30s
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  redis:
  store:
  caches:
