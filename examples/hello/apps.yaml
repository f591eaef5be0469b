# towpath up examples/hello/apps.yaml
# curl http://127.0.0.1:8000/hello
apps:
  hello:
    command: python3 server.py
    route: /hello
    replicas: 2
    health: /health
    env:
      GREETING: Hello
