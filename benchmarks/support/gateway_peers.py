"""LiteLLM and sglang-router in front of the same servers. Each ends with its cluster.

Both may try to reach the internet, so the caller runs them in a network namespace that has only
loopback.
"""

import json
from pathlib import Path

from benchmarks.support.baselines import PORT
from tests.harness.cluster import Cluster
from tests.harness.processes import Daemon

PROGRAMS = Path(__file__).parents[2] / ".tools/gateway-peers/bin"


def litellm(cluster: Cluster, ip: str, servers: list[str], model: str, key: str) -> Daemon:
    """It checks only its master key, and has no database in which to record usage."""
    upstream = {"model": f"openai/{model}", "api_key": "none"}
    deployments = [
        {"model_name": model, "litellm_params": upstream | {"api_base": f"http://{server}/v1"}}
        for server in servers
    ]
    config = cluster.directory / "litellm.yaml"
    config.write_text(json.dumps({"model_list": deployments}))
    command = [PROGRAMS / "litellm", "--config", config, "--host", ip, "--port", PORT]
    env = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_MASTER_KEY": key,
        "LITELLM_LOG": "ERROR",
    }
    return cluster.spawn("litellm", *command, env=env)


def sglang_router(cluster: Cluster, ip: str, servers: list[str], policy: str) -> Daemon:
    """It checks no key, and counts no usage."""
    return cluster.spawn(
        f"sglang-{policy}",
        *(PROGRAMS / "python", "-m", "sglang_router.launch_router"),
        *("--host", ip, "--port", PORT, "--prometheus-host", ip),
        *("--policy", policy, "--log-level", "error"),
        *("--worker-urls", *(f"http://{server}" for server in servers)),
    )
