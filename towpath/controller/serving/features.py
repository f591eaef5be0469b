"""What an app asks for that some node's proxy cannot do."""

from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.refusals import Conflict
from towpath.spec.app import AppSpec


def _lacks_a_home(state: ClusterState) -> bool:
    """Whether several proxies run, and none of them can count requests for the others."""
    proxies = [node.facts.proxy for node in state.nodes.values() if node.runs_proxy]
    return len(proxies) > 1 and "haproxy" not in proxies


def check_limit_can_hold(state: ClusterState, name: str, spec: AppSpec) -> None:
    if spec.max_ongoing_requests and _lacks_a_home(state):
        raise Conflict(
            f"The max_ongoing_requests of {name} cannot hold, because built-in proxies do not "
            "share a count; run one node with --proxy haproxy, or remove the field.",
            f"apps.{name}.max_ongoing_requests",
        )


def unsupported(state: ClusterState, spec: AppSpec) -> list[str]:
    lacks = ["gRPC"] if "grpc" in spec.protocols else []
    if spec.balance in ("local_first", "model"):
        lacks.append(f"balance: {spec.balance}")
    if spec.max_ongoing_requests and _lacks_a_home(state):
        lacks.append("a shared count, so each applies max_ongoing_requests by itself")
    if not lacks:
        return []
    proxies = [node for node in state.nodes.values() if node.runs_proxy]
    builtin = sorted(node.name for node in proxies if node.facts.proxy == "builtin")
    if not builtin:
        return []
    return [f"the built-in proxy on {', '.join(builtin[:5])} lacks {', '.join(lacks)}"]
