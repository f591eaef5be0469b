# Three models that sleep instead of stopping. These settings follow the documentation and source
# of vLLM and SGLang, and have not been run on a GPU.
x-model: &model {health: /health, replicas: {min: 0, max: 1}, gpu_memory: 24GiB}
apps:
  level1:  # vLLM parks the weights in RAM.
    <<: *model
    command: &vllm |
      vllm serve $MODEL --host $HOST --port $PORT --enable-prompt-tokens-details
      --enable-sleep-mode --gpu-memory-utilization $TOWPATH_GPU_SHARE
    env: {MODEL: Qwen/Qwen3-8B, VLLM_SERVER_DEV_MODE: 1}
    models: [Qwen/Qwen3-8B]
    memory: 24GiB
    sleep: {request: "POST /sleep?level=1", wake: POST /wake_up, gpu_memory: 2GiB}
  level2:  # vLLM reads them from disk again.
    <<: *model
    command: *vllm
    env: {MODEL: Qwen/Qwen3-4B, VLLM_SERVER_DEV_MODE: 1}
    models: [Qwen/Qwen3-4B]
    sleep:
      request: POST /sleep?level=2
      wake:
        - POST /wake_up
        - {request: POST /collective_rpc, json: {method: reload_weights}}
        - POST /reset_prefix_cache
      gpu_memory: 2GiB
  sglang:
    <<: *model
    command: |
      python -m sglang.launch_server --model-path Qwen/Qwen3-1.7B --host $HOST --port $PORT
      --enable-memory-saver --enable-weights-cpu-backup --mem-fraction-static $TOWPATH_GPU_SHARE
      --enable-cache-report
    health: /ready  # Its /health generates a token, and so waits behind a long prompt.
    models: [Qwen/Qwen3-1.7B]
    sleep:
      request: {request: POST /release_memory_occupation, json: {}}
      wake: {request: POST /resume_memory_occupation, json: {}}
      gpu_memory: 2GiB
