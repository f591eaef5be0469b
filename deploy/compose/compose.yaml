# A controller, three nodes and the example app.
#
#   export TOWPATH_TOKEN=$(openssl rand -hex 32)
#   docker compose up --build --detach
#   curl http://127.0.0.1:8001/hello
#
# Each node's port also serves the models of any app, at /v1. compose.gpus.yaml adds GPUs.

x-environment: &environment
  TOWPATH_TOKEN: ${TOWPATH_TOKEN:?set it to a long random string}
  TOWPATH_CONTROLLER: http://controller:7400
  # The services use TLS among themselves. A browser on this machine does not, and it arrives at a
  # published port from one of these networks.
  TOWPATH_PLAIN_HTTP: 10.0.0.0/8,172.16.0.0/12,192.168.0.0/16

x-towpath: &towpath
  build: ../..
  environment: *environment
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-agent: &agent
  <<: *towpath
  command: [agent]
  # Time to drain the node, and then to stop its replicas.
  stop_grace_period: 2m
  depends_on:
    controller: {condition: service_healthy}

services:
  controller:
    <<: *towpath
    command: [controller, --listen, "0.0.0.0:7400"]
    ports: ["127.0.0.1:7400:7400"]
    # The apps, the keys and their usage.
    volumes: ["controller:/var/lib/towpath"]

  # A node is named after its host name, and its volume keeps its identity.
  node1:
    <<: *agent
    hostname: node1
    ports: ["127.0.0.1:8001:8000"]
    volumes: ["node1:/var/lib/towpath"]

  node2:
    <<: *agent
    hostname: node2
    ports: ["127.0.0.1:8002:8000"]
    volumes: ["node2:/var/lib/towpath"]

  node3:
    <<: *agent
    hostname: node3
    ports: ["127.0.0.1:8003:8000"]
    volumes: ["node3:/var/lib/towpath"]

  # Applies the image's app file, and ends when every proxy serves it.
  apply:
    <<: *towpath
    command: [apply, apps.yaml, --wait]
    restart: "no"
    healthcheck: {disable: true}
    depends_on:
      node1: {condition: service_healthy}
      node2: {condition: service_healthy}
      node3: {condition: service_healthy}

volumes:
  controller:
  node1:
  node2:
  node3:
