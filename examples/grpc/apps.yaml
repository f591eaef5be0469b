# pip install grpcio grpcio-health-checking   (Towpath's own environment has both)
# towpath up examples/grpc/apps.yaml
# python3 examples/grpc/client.py
apps:
  greeter:
    command: python3 server.py
    protocols: [grpc]
    health: grpc
    replicas: 2
