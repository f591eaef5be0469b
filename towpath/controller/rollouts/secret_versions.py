"""Which version of each secret a revision runs with."""

from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.refusals import Conflict
from towpath.spec.run import RunSpec
from towpath.wire.status import Revision


def todays_versions(state: ClusterState, app: str, run: RunSpec) -> dict[str, int]:
    """A provider's secret is no part of its revision, since gateways always use the newest."""
    for name in filter(None, [*run.secrets, run.provider and run.provider.secret]):
        if name not in state.secrets:
            raise Conflict(
                f"{app} needs the secret {name}; run `towpath secret set {name}`.",
                f"apps.{app}.{'provider' if run.provider else 'secrets'}",
            )
    return {name: state.secrets[name].version for name in run.secrets}


def is_up_to_date(state: ClusterState, revision: Revision) -> bool:
    provider = revision.run.provider
    if provider and provider.secret and provider.secret not in state.secrets:
        return False
    newest = {n: state.secrets[n].version for n in revision.secrets if n in state.secrets}
    return newest == revision.secrets
