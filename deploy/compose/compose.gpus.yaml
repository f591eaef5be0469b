# Gives node1 of compose.yaml this machine's NVIDIA GPUs. It needs the NVIDIA Container Toolkit.
#
#   docker compose -f compose.yaml -f compose.gpus.yaml up --build --detach

services:
  # Each node places models as if its GPUs were its own, so a GPU must go to one node only.
  # To divide them among nodes, replace `count` with a list such as `device_ids: ["0"]`.
  node1:
    # PyTorch and NCCL share tensors through /dev/shm, which has 64 MB by default.
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
