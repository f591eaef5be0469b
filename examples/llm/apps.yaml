# A language model that runs only while it is asked. README.md has the commands.
apps:
  chat:
    command: transformers serve HuggingFaceTB/SmolLM2-135M-Instruct --host $HOST --port $PORT
    route: /chat
    health: /health
    info: /v1/models
    replicas: {min: 0, max: 2, target_ongoing_requests: 2, idle_after: 1m}
    max_ongoing_requests: 2
    max_queued_requests: 20
    # gpus: 1   # Without this line the replica sees no GPU, and runs on the CPU.
