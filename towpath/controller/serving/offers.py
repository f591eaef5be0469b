"""Providers and fallbacks: their rules at `apply`, and what gateways are told of them."""

import json
from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter

from yarl import URL

from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import AppRecord
from towpath.controller.state.refusals import Conflict
from towpath.system.tls import is_loopback
from towpath.wire.targets import Offer, ProviderTarget


def check_fallbacks(before: ClusterState, after: ClusterState, changed: Collection[str]) -> None:
    """Refuse a loop, an unknown model, and the removal of a model that is a fallback."""
    leads_to: dict[str, list[str]] = {}
    for name in sorted(after.apps_with_models()):
        for model in after.apps[name].spec.fallback:
            if owners := after.models.get(model):
                leads_to.setdefault(name, []).extend(owners)
            elif name in changed or model in before.models:
                raise Conflict(
                    f"No app would have the model {model!r}, which is a fallback of {name}; "
                    "give it to an app, or take it out of that list.",
                    f"apps.{name}.fallback",
                )
    try:
        TopologicalSorter(leads_to).prepare()
    except CycleError as error:
        loop = error.args[1][::-1]
        raise Conflict(
            f"The fallbacks make a loop, {' to '.join(loop[:10])}; remove one of them.",
            f"apps.{next((name for name in loop if name in changed), loop[0])}.fallback",
        ) from None


def provider_warnings(app: AppRecord) -> list[str]:
    if (provider := app.spec.provider) and provider.secret:
        url = URL(provider.url)
        if url.scheme == "http" and not is_loopback(url.host or ""):
            return ["its provider's key and all prompts cross the network in the clear; use https"]
    return []


def secrets_of_providers(app: AppRecord) -> set[str]:
    providers = (app.run(number).provider for number in (app.current, app.stable or app.current))
    return {provider.secret for provider in providers if provider and provider.secret}


def offer(state: ClusterState, app: AppRecord, *, has_targets: bool) -> Offer | None:
    spec = app.spec
    # A provider serves until the replicas that replace it are ready.
    run = spec if spec.provider or has_targets else app.run(app.stable or app.current)
    provider = None
    if run.provider:
        secret = state.secrets.get(run.provider.secret or "")
        version = secret.version if secret else 0
        provider = ProviderTarget(
            **dict(run.provider), served_model=run.served_model, secret_version=version
        )
    found = Offer(
        provider=provider,
        fallback=spec.fallback,
        fallback_after_s=spec.fallback_after,
        price=spec.price,
        model_info={model: json.dumps(info) for model, info in spec.model_info.items()},
        unlisted=spec.unlisted,
    )
    return found if spec.models and found != Offer() else None
