"""Secrets. A changed one rolls out like any change, and its old value stays while it is in use."""

from collections import defaultdict
from collections.abc import Mapping

from towpath.controller.rollouts.secret_versions import is_up_to_date
from towpath.controller.serving.offers import secrets_of_providers
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Drop, Effects, Outcome
from towpath.controller.state.records import SecretRecord
from towpath.controller.state.refusals import Conflict, NotFound
from towpath.controller.workloads import commands
from towpath.wire.deployments import SecretInfo, SecretsSet, SecretValues, secret_key

MAX_SECRETS = 1000


def _uses(state: ClusterState) -> dict[str, set[tuple[str, int]]]:
    """By secret: each app that runs on it, with the version."""
    uses = defaultdict(set)
    for app in state.apps.values():
        for name in secrets_of_providers(app) & state.secrets.keys() if app.spec.models else ():
            uses[name].add((app.name, state.secrets[name].version))
        kept = [revision for revision in app.revisions if revision.secrets]
        in_use = state.revisions_in_use(app) if kept else ()
        for revision in (revision for revision in kept if revision.number in in_use):
            for name, version in revision.secrets.items():
                uses[name].add((app.name, version))
    return uses


def listed(state: ClusterState) -> list[SecretInfo]:
    uses = _uses(state)
    return [
        SecretInfo(name=name, set_at=s.set_at, by=s.by, apps=sorted({a for a, _ in uses[name]}))
        for name, s in sorted(state.secrets.items())
    ]


def set_values(state: ClusterState, values: Mapping[str, str], by: str) -> Outcome[SecretsSet]:
    if len(state.secrets.keys() | values.keys()) > MAX_SECRETS:
        raise Conflict(f"A cluster has at most {MAX_SECRETS:,} secrets; delete some first.")
    changed = []
    for name, value in sorted(values.items()):
        old = state.secrets.get(name)
        if old is None or old.values[old.version] != value:
            # Versions follow the clock, so that none recurs after a deletion or a restore.
            version = max(int(state.wall * 1000), old.version + 1 if old else 0)
            kept = (old.values if old else {}) | {version: value}
            changed.append(SecretRecord(name=name, values=kept, set_at=round(state.wall, 3), by=by))
            yield from (changed[-1], AddEvent("set secret", f"{by} set {name}"))
    after, apps = state.after(changed), {}
    for name, app in sorted(state.apps.items()):
        names_one = not values.keys().isdisjoint(app.spec.secrets) and not app.awaits_apply
        if names_one and not is_up_to_date(after, app.revision(app.current)):
            apps[name] = yield from commands.restart(after, name, "one of its secrets was set")
    return SecretsSet(changed=[each.name for each in changed], apps=apps)


def delete(state: ClusterState, name: str, by: str) -> Effects:
    if name not in state.secrets:
        raise NotFound(f"There is no secret {name[:100]!r}; `towpath secret list` shows them.")
    if users := sorted({app for app, _ in _uses(state)[name]}):
        raise Conflict(
            f"{', '.join(users[:5])} still run on {name}; take it out of their secrets, and let "
            "the new revision run once."
        )
    yield from (Drop(state.secrets[name]), AddEvent("delete secret", f"{by} deleted {name}"))


def erase_unused(state: ClusterState) -> Effects:
    with_old = [secret for secret in state.secrets.values() if len(secret.values) > 1]
    uses = _uses(state) if with_old else {}
    for secret in with_old:
        kept = {secret.version, *(version for _, version in uses[secret.name])}
        yield secret.but(values={v: value for v, value in secret.values.items() if v in kept})


def for_node(state: ClusterState, node: str) -> SecretValues:
    orders = [(each.app, each.revision) for each in state.replicas_on(node) if each.started]
    orders += [(each.app, each.revision) for each in state.preparations_on(node) if not each.done]
    wanted = [
        each for app, number in orders for each in state.apps[app].revision(number).secrets.items()
    ]
    for app in state.apps_with_models():  # Any node may run a gateway.
        names = secrets_of_providers(state.apps[app]) & state.secrets.keys()
        wanted += [(name, state.secrets[name].version) for name in names]
    return SecretValues(
        values={secret_key(name, n): state.secrets[name].values[n] for name, n in wanted}
    )
