# Three machines that train mlp, and go on with two. From the top of the sources:
#   export LOCKSTEP_TOKEN=$(openssl rand -hex 32)
#   docker compose --file docker/compose.yaml up --build
#   docker compose --file docker/compose.yaml kill node2    (in another terminal; "start" it again)
name: lockstep

x-node: &node
  image: lockstep
  pull_policy: never
  command: >
    lockstep run --nnodes 2:3 --nproc-per-node 1 --rdzv-endpoint node0:29400
    mlp --threads 1 --shards 6 --checkpoint-dir states --checkpoint-every 100 --report report.json
  environment:
    LOCKSTEP_TOKEN: ${LOCKSTEP_TOKEN:?set it to a secret, such as the output of openssl rand -hex 32}
  volumes: ["job:/job"]
  stop_grace_period: 1m

services:
  node0:
    <<: *node
    hostname: node0
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args:
        BASE: ${BASE:-docker.io/library/debian:12-slim}
  node1:
    <<: *node
    hostname: node1
  node2:
    <<: *node
    hostname: node2

networks:
  # MPI's traffic is neither encrypted nor authenticated, so nothing else may reach it.
  default:
    internal: true

volumes:
  job:
