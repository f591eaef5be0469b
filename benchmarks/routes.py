"""From asking for a new route to its first 200."""

import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.figure import Figure
from benchmarks.support.baselines import PORT, BareHAProxy, Traefik, nginx
from benchmarks.support.measure import seconds_of, until, until_served
from tests.harness import web
from tests.harness.cluster import Cluster

ROUNDS = 15
_PAUSE_S = 0.55
"""Four of these pass between two changes to Traefik, which outlasts its throttle."""


def _served_after_ms(change: Callable[[], object], url: str) -> float:
    time.sleep(_PAUSE_S)
    return seconds_of(change, partial(until_served, url)) * 1000


def run() -> Iterator[Figure]:
    with Cluster(quick=False) as few, Cluster(quick=False) as many:
        backend = nginx(few)
        app = {"targets": [f"{backend}:{PORT}"]}
        names = [f"app{n:04}" for n in range(3000)]
        few.start().apply(dict.fromkeys(names[:10], app))
        many.start().apply(dict.fromkeys(names, app))
        others = {"bare": BareHAProxy(few, backend), "traefik": Traefik(few, backend, names[:10])}
        others["bare"].route(names[:10])
        until(lambda: web.request("GET", f"{others['bare'].url}/new").status == 503)
        times: dict[str, list[float]] = {name: [] for name in ("few", "many", *others)}
        for turn in range(ROUNDS):
            new = f"new{turn:02}"
            for name, cluster in (("few", few), ("many", many)):
                put = partial(cluster.put, new, app)
                times[name].append(_served_after_ms(put, f"{cluster.node.url}/{new}"))
                cluster.call("DELETE", f"/v1/apps/{new}")
            for name, proxy in others.items():
                route = partial(proxy.route, [*names[:10], new])
                times[name].append(_served_after_ms(route, f"{proxy.url}/{new}"))

    ours, bare, reload = times["few"], times["bare"], "Reloading a bare HAProxy"
    yield Figure("A new route, to its first 200", "ms", ours, at_most=15)
    yield Figure("A new route", "ms", ours, reload, bare, at_most=0.25)
    yield Figure("A new route in Traefik", "ms", times["traefik"], reload, bare)
    yield Figure("A new route among 3,000", "ms", times["many"], "Among 10", ours, at_most=2)
