"""Seeded properties of the diff, against a model of HAProxy's commands and against HAProxy."""

import copy
import random
from dataclasses import replace

import pytest
from structlog.testing import capture_logs

from tests.haproxy.rig import KEYS
from towpath.config.settings import ClusterSettings
from towpath.config.units import join_address
from towpath.haproxy import proxy as proxy_module
from towpath.haproxy.commands import BARRIER
from towpath.haproxy.diff import Differ
from towpath.haproxy.entries import Site
from towpath.haproxy.layout import HOSTS, OWNERS, ROUTE_ENTRIES, ROUTES, Layout, Server, in_pool
from towpath.haproxy.replies import BackendRows, Row
from towpath.haproxy.route_entry import RouteEntry
from towpath.wire.proxy import ProxyOptions, ServedGroup
from towpath.wire.targets import Canary, Target, TargetGroup

OPTIONS = ProxyOptions(ClusterSettings(), KEYS, synced=True)
SITE = Site("n1", "z1", "127.0.0.1:7402")


def some_route(rng, app, protocol, prefix):
    limit = rng.choice([None, None, 1, 3])
    targets = {
        f"{app}-{n}": Target(
            ip=rng.choice(["127.0.0.1"] * 5 + ["::1"]),
            port=30000 + 100 * int(app[-1]) + n,
            node=f"n{n % 3}",
            zone=f"z{n % 2}",
            revision=1 + n % 2,
            model_ids=rng.sample(["m", "a b;c", "org/é:1"], rng.randrange(3)),
        )
        for n in rng.sample(range(24), rng.choice([0, 1, 2, 3, 3, 6, 14]))
    }
    group = TargetGroup(
        app_name=app,
        protocol=protocol,
        route_prefix=prefix,
        targets=targets,
        hosts=rng.choice([None, None, ["a.test"], ["a.test", "b.test"]]),
        balance=rng.choice(["least_requests", "least_requests", "model", "local_first"]),
        busy_at=4,
        max_ongoing_requests=limit,
        canary=rng.choice([None, None, Canary(revision=2, percent=12.5)]),
        hold_s=rng.choice([None, 5]),
    )
    ids = sorted(targets)
    home = limit and rng.choice([SITE.peer_address, "127.0.0.2:7402"])
    pins = {f"{rng.getrandbits(128):032x}": id_ for id_ in ids[:1] if limit and rng.random() < 0.3}
    return ServedGroup(group, frozenset(ids[1:2] if rng.random() < 0.3 else ()), home, pins)


def change(rng, routes):
    """Add, alter or remove a few groups, which may take over each other's prefixes."""
    keys = [f"app{n}/{protocol}" for n in range(5) for protocol in ("http", "grpc")]
    changed = rng.sample(keys, rng.randint(1, 4))
    for key in changed:
        routes.pop(key, None)
    for key in changed:
        taken = {r.group.route_prefix for r in routes.values() if r.group.protocol == "http"}
        prefix = rng.choice(sorted({"/", "/a", "/a/b", "/ab", "/c", "/d"} - taken))
        if rng.random() < 0.8:
            routes[key] = some_route(rng, *key.split("/"), prefix)
    return set(changed)


class ModelledWorker:
    """Takes commands as HAProxy does, and fails on any that HAProxy would refuse."""

    def __init__(self, layout):
        self.maps = copy.deepcopy(layout.maps)
        self.backends = {name: dict(servers) for name, servers in layout.backends.items()}

    def run(self, commands):
        for command in commands:
            if command != BARRIER:
                self.execute(command.line.split(" "))
                self.check()

    def execute(self, words):
        match words:
            case ["add" | "set" as verb, "map", name, key, value]:
                assert (key in self.maps[name]) == (verb == "set")
                self.maps[name][key] = value
            case ["del", "map", name, key]:
                del self.maps[name][key]
            case ["add", "server", path, address, "minconn", _, "maxconn", maxconn, *_]:
                backend, name = path.split("/")
                assert name not in self.backends[backend]
                self.backends[backend][name] = Server("", address, int(maxconn), "maint")
            case ["set", "server", path, "addr", ip, "port", port]:
                assert self.alter(path, address=join_address(ip, int(port))).state == "maint"
            case ["set", "server", path, "state", state]:
                self.alter(path, state=state)
            case ["set", "maxconn", "server", path, maxconn]:
                assert int(maxconn) > 0
                self.alter(path, maxconn=int(maxconn))
            case ["set", "server", path, "weight", "0"]:
                if self.alter(path).state == "ready":
                    self.alter(path, state="drain")
            case ["enable", "health", path] | ["set", "server", path, "health", "up"]:
                self.alter(path)
            case ["set", "server", path, "weight", "1"]:
                assert self.alter(path).state == "ready"
            case _:
                raise AssertionError(words)

    def alter(self, path, **fields):
        backend, name = path.split("/")
        self.backends[backend][name] = replace(self.backends[backend][name], **fields)
        return self.backends[backend][name]

    def check(self):
        """Whatever a request finds leads to a ready server of its own group."""
        for name in (HOSTS, ROUTES):
            assert set(self.maps[name].values()) <= self.maps[ROUTE_ENTRIES].keys()
        for key, text in self.maps[ROUTE_ENTRIES].items():
            entry = RouteEntry(*text.split("|"))
            assert key.startswith(entry.group)
            for backend in filter(in_pool, (entry.backend, entry.canary)):
                assert self.maps[OWNERS][backend] == entry.group
                servers = self.backends[backend]
                choices = [servers[entry.server]] if entry.server else servers.values()
                assert any(server.state == "ready" for server in choices)

    def matches(self, layout):
        def bare(backends):
            return {
                b: {n: replace(s, target="") for n, s in ss.items()} for b, ss in backends.items()
            }

        return self.maps == layout.maps and bare(self.backends) == bare(layout.backends)


def reap(differ, worker, busy):
    for backend in sorted(differ.leaving):
        rows = {name: Row(running=int(busy())) for name in differ.layout.backends[backend]}
        before = dict(differ.layout.backends[backend])
        total = Row(running=sum(row.running for row in rows.values()))
        owner = differ.layout.maps[OWNERS].get(backend)
        worker.run(differ.reap(backend, BackendRows(total, rows)))
        for name, server in differ.layout.backends[backend].items():
            assert not rows[name].running or server.state != "maint" or before[name] == server
        assert not total.running or differ.layout.maps[OWNERS].get(backend) == owner


@pytest.mark.parametrize("seed", range(15))
def test_commands_reach_the_routes_and_are_safe_at_every_step(seed):
    rng, routes = random.Random(seed), {}
    differ = Differ(Layout.spare(2), SITE)
    worker, changed = ModelledWorker(differ.layout), None
    for _ in range(25):
        commands = differ.update(OPTIONS, routes, changed)
        if differ.layout.outgrown:
            differ.drop_leaving()
            differ.layout.outgrown = False
            worker = ModelledWorker(differ.layout)
            commands = differ.update(OPTIONS, routes, None)
        worker.run(commands)
        assert worker.matches(differ.layout)
        if rng.random() < 0.3:  # A new agent, which knows only what it reads.
            differ = Differ(Layout(differ.layout.backends, differ.layout.maps), SITE)
        assert differ.update(OPTIONS, routes, None) == []
        reap(differ, worker, lambda: rng.random() < 0.3)
        worker.run(differ.update(OPTIONS, routes, None))
        changed = change(rng, routes)

    for scope in (changed, None):
        differ.update(OPTIONS, routes, scope)
        differ.drop_leaving()
    for key, route in routes.items():
        limit, reserved = route.group.max_ongoing_requests, set(route.reservations.values())
        wanted = route.group.targets.keys() - route.avoid - (reserved if limit == 1 else set())
        serving = [
            (server.target, server.address)
            for backend, _, server in differ.layout.servers()
            if differ.layout.maps[OWNERS][backend] == key and server.target != "home"
        ]
        assert sorted(serving) == sorted((id_, route.group.targets[id_].address) for id_ in wanted)

    worker = ModelledWorker(differ.layout)
    worker.run(differ.update(OPTIONS, {}, set(routes)))
    reap(differ, worker, lambda: False)
    assert not any(worker.maps[name] for name in (OWNERS, ROUTE_ENTRIES, ROUTES, HOSTS))
    assert list(differ.layout.servers()) == []


async def test_haproxy_holds_just_what_the_diff_believes(new_node, monkeypatch):
    monkeypatch.setattr(proxy_module, "AUDIT_INTERVAL_S", 0)
    monkeypatch.setattr(proxy_module, "UPKEEP_SHARE", 1000)
    monkeypatch.setattr("towpath.haproxy.processes.workers.DELETE_AFTER_S", 0)
    node, rng, routes = new_node(spare_backends=2), random.Random(0), {}
    with capture_logs() as logs:
        for step in range(40):
            await node.proxy.sync(OPTIONS, routes, change(rng, routes))
            if step % 3 == 0:
                await node.proxy.sample()
            if step % 15 == 14:
                await node.restart_agent()
                await node.proxy.sync(OPTIONS, routes, None)
            await node.proxy.maintain()
    assert [entry for entry in logs if entry["log_level"] != "info"] == []
    assert {entry.get("reason") for entry in logs} == {None, "pool"}
