# Adds a three-member etcd and two more controllers to compose.yaml.
#
#   docker compose -f compose.yaml -f compose.etcd.yaml up --build --detach

x-store: &store
  TOWPATH_TOKEN: ${TOWPATH_TOKEN:?set it to a long random string}
  TOWPATH_STORE: etcd://etcd1:2379,etcd2:2379,etcd3:2379
  TOWPATH_PLAIN_HTTP: 10.0.0.0/8,172.16.0.0/12,192.168.0.0/16

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-controller: &controller
  <<: *confined
  build: ../..
  command: [controller, --listen, "0.0.0.0:7400"]
  networks: [default, store]

x-client: &client
  environment:
    TOWPATH_CONTROLLER: http://controller:7400,http://controller2:7400,http://controller3:7400

x-etcd: &etcd
  <<: *confined
  build: {context: ., dockerfile: etcd.Dockerfile}
  networks: [store]
  environment:
    ETCD_INITIAL_CLUSTER: etcd1=http://etcd1:2380,etcd2=http://etcd2:2380,etcd3=http://etcd3:2380
    ETCD_LISTEN_PEER_URLS: http://0.0.0.0:2380
    ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
    # Otherwise etcd keeps every old version of a key until it is full.
    ETCD_AUTO_COMPACTION_RETENTION: 1h

services:
  controller:
    networks: [default, store]
    environment: {<<: *store, TOWPATH_ADVERTISE: "http://controller:7400"}

  controller2:
    <<: *controller
    environment: {<<: *store, TOWPATH_ADVERTISE: "http://controller2:7400"}
    ports: ["127.0.0.1:7410:7400"]

  controller3:
    <<: *controller
    environment: {<<: *store, TOWPATH_ADVERTISE: "http://controller3:7400"}
    ports: ["127.0.0.1:7420:7400"]

  node1: *client
  node2: *client
  node3: *client
  apply: *client

  etcd1:
    <<: *etcd
    command:
      - --name=etcd1
      - --initial-advertise-peer-urls=http://etcd1:2380
      - --advertise-client-urls=http://etcd1:2379
    volumes: ["etcd1:/data"]

  etcd2:
    <<: *etcd
    command:
      - --name=etcd2
      - --initial-advertise-peer-urls=http://etcd2:2380
      - --advertise-client-urls=http://etcd2:2379
    volumes: ["etcd2:/data"]

  etcd3:
    <<: *etcd
    command:
      - --name=etcd3
      - --initial-advertise-peer-urls=http://etcd3:2380
      - --advertise-client-urls=http://etcd3:2379
    volumes: ["etcd3:/data"]

networks:
  # This etcd asks for no login, so replicas are kept off its network.
  store:
    internal: true

volumes:
  etcd1:
  etcd2:
  etcd3:
