"""Computes the gateway's configuration from what the controller has published."""

from collections.abc import Mapping

from towpath.gateway.files import Config, Model, ServedName
from towpath.wire.assignment import Assignment
from towpath.wire.endpoint import MODEL_HEADER, model_digest, served_names
from towpath.wire.gateway import KeyRing, LimitUse, key_hash
from towpath.wire.targets import GROUP_HEADER, TargetGroup


def gateway_config(
    groups: Mapping[str, TargetGroup], assignment: Assignment, return_socket: str
) -> Config:
    return Config(
        return_socket=return_socket,
        models={
            name: _model(name, key, group)
            for key, group in groups.items()
            for name in group.models or ()
        },
        own_routes={key: group.models for key, group in groups.items() if group.models},
        keys=assignment.key_ring,
        relay_hash=key_hash(assignment.keys.relay.encode()),
        route=assignment.settings.gateway_route,
        origins=assignment.settings.gateway_origins,
        max_body_bytes=assignment.settings.gateway_max_body,
    )


def merge_limit_use(
    known: Mapping[str, LimitUse], received: Mapping[str, LimitUse], keys: KeyRing, today: int
) -> dict[str, LimitUse]:
    """Take the other nodes' use of each key from the controller, but never lower today's tokens.

    A new leader's figures are too low until every node has reported to it.
    """
    merged = dict(received)
    for key in known.keys() & {grant.name for grant in keys.grants.values()}:
        use, tokens = received.get(key, LimitUse()), known[key].tokens.get(today, 0)
        if tokens > use.tokens.get(today, 0):
            merged[key] = use.model_copy(update={"tokens": {today: tokens}})
    return merged


def _model(name: str, key: str, group: TargetGroup) -> Model:
    served_as = [
        ServedName(
            name=served or name,
            weight=weight,
            headers=f"{GROUP_HEADER}: {key}\r\n{MODEL_HEADER}: {model_digest(served or name)}\r\n",
        )
        for served, weight in served_names(group).items()
    ]
    # An affinity key costs a second pass over the prompt, and one replica leaves nothing to choose.
    by_prefix = bool(group.by_prefix) and len(group.targets) != 1
    return Model(served_as=served_as, by_prefix=by_prefix, loaded=bool(group.targets))
