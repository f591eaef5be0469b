"""Computes the gateway's configuration from what the controller has published."""

import json
import string
from collections.abc import Mapping
from urllib.parse import quote

from towpath.gateway.files import App, Config, Model, Provider, ServedName
from towpath.wire.assignment import Assignment
from towpath.wire.endpoint import MODEL_HEADER, model_digest, served_names
from towpath.wire.gateway import KeyRing, LimitUse, key_hash, month_of
from towpath.wire.targets import GROUP_HEADER, Offer, TargetGroup

_NO_OFFER, _UNUSED = Offer(), LimitUse()


def gateway_config(
    groups: Mapping[str, TargetGroup],
    assignment: Assignment,
    return_socket: str,
    secrets: Mapping[str, str],
) -> Config:
    settings = assignment.settings
    return Config(
        return_socket=return_socket,
        models={
            name: _model(name, key, group)
            for key, group in groups.items()
            for name in group.models or ()
        },
        apps={
            key: _app(group, secrets, settings.request_timeout)
            for key, group in groups.items()
            if group.models
        },
        own_routes={key: group.models for key, group in groups.items() if group.models},
        keys=assignment.key_ring,
        relay_hash=key_hash(assignment.keys.relay.encode()),
        route=settings.gateway_route,
        origins=settings.gateway_origins,
        max_body_bytes=settings.gateway_max_body,
        queue_timeout_s=settings.queue_timeout,
        log_file_bytes=settings.log_file_size,
    )


def secrets_needed(groups: Mapping[str, TargetGroup]) -> dict[str, int]:
    providers = (group.offer.provider for group in groups.values() if group.offer)
    return {p.secret: p.secret_version for p in providers if p and p.secret and p.secret_version}


def secrets_of_moved(groups: Mapping[str, TargetGroup], old: Config | None) -> set[str | None]:
    """The secrets of the apps that had no key for their provider's URL in the last config."""
    before = {key: app.provider for key, app in (old.apps.items() if old else ())}
    known = {(key, provider.url) for key, provider in before.items() if provider and provider.key}
    now = {key: group.offer.provider for key, group in groups.items() if group.offer}
    return {each.secret for key, each in now.items() if each and (key, each.url) not in known}


def merge_limit_use(
    known: Mapping[str, LimitUse], received: Mapping[str, LimitUse], keys: KeyRing, today: int
) -> dict[str, LimitUse]:
    """Take the other nodes' use of each key from the controller, but never lower what is spent.

    A new leader's figures are too low until every node has reported to it.
    """
    merged = dict(received)
    for key in known.keys() & {grant.name for grant in keys.grants.values()}:
        for member, day in (("tokens", today), ("cost", month_of(today))):
            use, spent = merged.get(key, _UNUSED), getattr(known[key], member).get(day, 0)
            if spent > getattr(use, member).get(day, 0):
                merged[key] = use.model_copy(update={member: {day: spent}})
    return merged


def _app(group: TargetGroup, secrets: Mapping[str, str], usual_timeout_s: float) -> App:
    offer, provider = group.offer or _NO_OFFER, None
    if offer.provider:
        key = secrets.get(offer.provider.secret or "", "").strip()
        provider = Provider(
            url=offer.provider.url,
            has_key=offer.provider.secret is not None,
            key=key if key and key.isascii() and key.isprintable() else None,
            timeout_s=group.request_timeout_s or usual_timeout_s,
        )
    return App(
        name=group.app_name,
        replicas={id_: target.served_model for id_, target in group.targets.items()},
        limited=group.max_ongoing_requests is not None,
        provider=provider,
        fallback=offer.fallback,
        fallback_after_s=offer.fallback_after_s,
        price=offer.price,
    )


def _model(name: str, key: str, group: TargetGroup) -> Model:
    offer = group.offer or _NO_OFFER
    names = {offer.provider.served_model: 1.0} if offer.provider else served_names(group)
    served_as = [
        ServedName(
            name=served or name,
            weight=weight,
            headers=f"{GROUP_HEADER}: {key}\r\n{MODEL_HEADER}: {model_digest(served or name)}\r\n",
        )
        for served, weight in names.items()
    ]
    # An affinity key costs a second pass over the prompt, and one replica leaves nothing to choose.
    by_prefix = bool(group.by_prefix) and len(group.targets) != 1
    return Model(
        served_as=served_as,
        by_prefix=by_prefix,
        loaded=bool(group.targets or offer.provider),
        group=key,
        reply_header=f"{MODEL_HEADER}: {quote(name, safe=string.punctuation)}\r\n",
        info=json.loads(offer.model_info.get(name, "{}")),
        listed=name not in offer.unlisted,
    )
