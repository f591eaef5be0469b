"""What an app asks for that some node's proxy cannot do."""

from towpath.controller.state.cluster_state import ClusterState
from towpath.spec.app import AppSpec


def unsupported(state: ClusterState, spec: AppSpec) -> list[str]:
    lacks = ["gRPC"] if "grpc" in spec.protocols else []
    if spec.balance in ("local_first", "model"):
        lacks.append(f"balance: {spec.balance}")
    if not lacks and not spec.max_ongoing_requests:
        return []
    proxies = [node for node in state.nodes.values() if node.runs_proxy]
    builtin = sorted(node.name for node in proxies if node.facts.proxy == "builtin")
    if spec.max_ongoing_requests and len(builtin) == len(proxies):
        lacks.append("max_ongoing_requests")
    if not builtin or not lacks:
        return []
    return [f"the built-in proxy on {', '.join(builtin[:5])} lacks {', '.join(lacks)}"]
