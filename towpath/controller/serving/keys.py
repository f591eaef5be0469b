"""Keys to the one endpoint. Only their hashes are stored."""

import math
from collections.abc import Iterable
from typing import Any, Literal

from towpath.config.units import join_address
from towpath.controller.nodes.protocol import is_of_last_release
from towpath.controller.serving import usage
from towpath.controller.serving.endpoint import grpc_warnings
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Drop, Effects, Outcome
from towpath.controller.state.records import AppRecord, ClusterRecord, KeyRecord
from towpath.controller.state.refusals import Conflict, NotFound
from towpath.wire.gateway import (
    DAY_S,
    MAX_REVOKED,
    NANO,
    KeyGrant,
    KeyRing,
    key_hash,
    key_id,
    month_of,
)
from towpath.wire.keys import ChangedKey, CreatedKey, KeyChange, KeyInfo, NewKey

MAX_KEYS = 10_000
_MOST_WARNINGS = 20


def create(state: ClusterState, wanted: NewKey, secret: str) -> Outcome[CreatedKey]:
    names = {record.grant.name for record in state.keys.values() if record.revoked_at is None}
    if wanted.name in names:
        raise Conflict(
            f"There is already a key {wanted.name}; revoke it first, or choose another name.",
            "name",
        )
    if len(names) >= MAX_KEYS:
        raise Conflict(f"A cluster has at most {MAX_KEYS:,} keys; revoke some first.")
    now = round(state.wall, 3)
    spending = usage.spending(reported := usage.with_reported(state))
    grant = _changed(reported, KeyGrant(name=wanted.name), wanted, spending)
    record = KeyRecord(digest=key_hash(secret.encode()), grant=grant, created_at=now)
    yield from (record, _after_change(state))
    yield AddEvent("create key", f"an operator made {wanted.name}")
    info, warnings = _info(state, record, spending), _warnings(state, wanted)
    return CreatedKey(**dict(info), secret=secret, url=_url(state), warnings=warnings)


def update(state: ClusterState, name: str, change: KeyChange) -> Outcome[ChangedKey]:
    record = _named(state, name, "change")[0]
    spending = usage.spending(reported := usage.with_reported(state))
    record = record.but(grant=_changed(reported, record.grant, change, spending))
    yield from (record, _after_change(state), AddEvent("update key", f"an operator changed {name}"))
    return ChangedKey(**dict(_info(state, record, spending)), warnings=_warnings(state, change))


def _changed(
    state: ClusterState, grant: KeyGrant, change: KeyChange, spending: usage.Spending
) -> KeyGrant:
    fields = change.model_dump(exclude_unset=True, exclude={"expires"})
    if "priority" in fields:
        fields["priority"] = change.priority or 0
    if "expires" in change.model_fields_set:
        now = round(state.wall, 3)
        fields["expires_at"] = None if change.expires is None else now + change.expires
    # Nodes count only against the limits that a key has, so a new limit is told of earlier use.
    today = int(state.wall // DAY_S)
    if change.budget_per_month and not grant.budget_per_month:
        month = month_of(today)
        records = (r for r in state.spent.values() if (r.key_name, r.day) == (grant.name, month))
        uncounted = spending.cost_this_month[grant.name] - sum(record.cost for record in records)
        fields["spent_before"] = {month: uncounted} if uncounted > 0 else {}
    if change.tokens_per_day and not grant.tokens_per_day:
        uncounted = spending.tokens_today[grant.name] - spending.counted_today[grant.name]
        fields["tokens_before"] = {today: uncounted} if uncounted > 0 else {}
    for node in state.nodes.values() if change.budget_per_month or change.max_concurrent else ():
        if is_of_last_release(node.facts):
            raise Conflict(f"The agent on {node.name} is too old for that limit; upgrade it.")
    return grant.model_copy(update=fields)


def _after_change(state: ClusterState) -> ClusterRecord:
    """The first change closes the endpoint to requests without a key. Nothing opens it again."""
    return state.cluster.but(keys_required=True, key_changes=state.cluster.key_changes + 1)


def _url(state: ClusterState) -> str | None:
    serving = [n for n in state.nodes.values() if n.runs_proxy and not (n.draining or n.lost)]
    if not serving:
        return None
    facts = min(serving, key=lambda node: node.name).facts
    address = join_address(facts.reachable_ip, facts.public_ports["http"])
    return f"http://{address}{state.settings.gateway_route}"


def _warnings(state: ClusterState, wanted: KeyChange) -> list[str]:
    warnings = []
    if state.models and not state.cluster.keys_required:
        warnings.append("this is the first key, so every request for a model now needs one")
    for name in sorted(state.apps_with_models()):
        warnings += grpc_warnings(state.apps[name])
    for model in wanted.models or ():
        if model not in state.models:
            warnings.append(
                f"no app has the model {model!r}; `towpath models` lists those that exist"
            )
    if wanted.budget_per_month:
        apps = (state.apps[name].spec for name in state.apps_with_models())
        free = {model for app in apps if not app.price for model in app.models}
        if free := free.intersection(wanted.models or free):
            warnings.append(f"{min(free)!r} has no price, so it uses nothing of the budget")
    return warnings[:_MOST_WARNINGS]


def needs_key(state: ClusterState, app: AppRecord) -> bool:
    """Whether only a key opens this app, so that a reader's token must not."""
    return state.cluster.keys_required and bool(app.spec.models)


def _named(state: ClusterState, name: str, verb: str) -> list[KeyRecord]:
    named = [r for r in state.keys.values() if r.grant.name == name and r.revoked_at is None]
    if not named:
        raise NotFound(
            f"There is no key {name[:100]!r} to {verb}; `towpath key list` shows the keys."
        )
    return named


def revoke(state: ClusterState, name: str) -> Effects:
    yield from _revoke(state, _named(state, name, "revoke"), "an operator revoked {}")


def revoke_again(state: ClusterState, ids: Iterable[str]) -> Effects:
    """Take in what a node remembers and a restored backup does not: that keys are required, and
    that these were revoked."""
    revived = [r for r in map(state.keys.get, ids) if r and r.revoked_at is None]
    if revived or not state.cluster.keys_required:
        yield from _revoke(state, revived, "{} had been revoked before the restore")


def _revoke(state: ClusterState, records: list[KeyRecord], reason: str) -> Effects:
    yield _after_change(state)
    revoked = [record.but(revoked_at=round(state.wall, 3)) for record in records]
    for record in revoked:
        yield from (record, AddEvent("revoke key", reason.format(record.grant.name)))
    yield from map(Drop, _revoked([*state.keys.values(), *revoked])[:-MAX_REVOKED])


def _revoked(records: Iterable[KeyRecord]) -> list[KeyRecord]:
    """Oldest first."""
    found = [record for record in records if record.revoked_at is not None]
    return sorted(found, key=lambda record: (record.revoked_at, record.key))


def listed(state: ClusterState) -> list[KeyInfo]:
    records = sorted(state.keys.values(), key=lambda record: (record.created_at, record.key))
    spending = usage.spending(usage.with_reported(state))
    return [_info(state, record, spending) for record in records]


def _stopped_by(
    grant: KeyGrant, spending: usage.Spending, today: int
) -> Literal["budget_per_month", "tokens_per_day"] | None:
    if spending.cost_this_month[grant.name] >= (grant.budget_per_month or math.inf) * NANO:
        return "budget_per_month"
    tokens = spending.counted_today[grant.name] + grant.tokens_before.get(today, 0)
    if tokens >= (grant.tokens_per_day or math.inf):
        return "tokens_per_day"
    return None


def _info(state: ClusterState, record: KeyRecord, spending: usage.Spending) -> KeyInfo:
    grant, expires_at = record.grant, record.grant.expires_at
    expired = expires_at is not None and expires_at <= state.wall
    is_active = record.revoked_at is None and not expired
    return KeyInfo(
        **dict(grant),
        spent=spending.cost_this_month[grant.name] / NANO,
        stopped_by=_stopped_by(grant, spending, int(state.wall // DAY_S)) if is_active else None,
        state="REVOKED" if record.revoked_at is not None else "EXPIRED" if expired else "ACTIVE",
        created_at=record.created_at,
        revoked_at=record.revoked_at,
    )


def key_ring(state: ClusterState) -> dict[str, Any]:
    """The `KeyRing` for gateways. It is made once for all nodes, until a key changes."""

    def make() -> dict[str, Any]:
        records = state.keys.values()
        return KeyRing(
            required=state.cluster.keys_required,
            grants={each.digest: each.grant for each in records if each.revoked_at is None},
            revoked=[key_id(each.digest) for each in _revoked(records)],
            version=(state.cluster.term, state.cluster.key_changes),
        ).document()

    return state.cached(state.cluster, "key ring", None, make)
