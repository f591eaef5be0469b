# Two chat models and an embedding model behind one URL. README.md has the commands.
# llama-server reads these LLAMA_ARG_ variables as it does its flags.
x-llama: &llama
  command: llama-server --host $HOST --port $PORT --threads 1 --parallel 2 --ctx-size 4096
  cwd: ../../.tools/models
  health: /health
  max_ongoing_requests: 2   # as many as --parallel; further requests wait in the proxy

apps:
  small:
    <<: *llama
    models: [smollm2-135m]
    env: {LLAMA_ARG_MODEL: SmolLM2-135M-Instruct.gguf, LLAMA_ARG_ALIAS: smollm2-135m}
    replicas: 2
  large:
    <<: *llama
    models: [smollm2-360m]
    env: {LLAMA_ARG_MODEL: SmolLM2-360M-Instruct.gguf, LLAMA_ARG_ALIAS: smollm2-360m}
    replicas: {min: 0, max: 1, idle_after: 1m}   # it runs only while it is asked
  embed:
    <<: *llama
    models: [minilm]
    env: {LLAMA_ARG_MODEL: all-MiniLM-L6-v2.gguf, LLAMA_ARG_ALIAS: minilm, LLAMA_ARG_EMBEDDINGS: 1}
