"""The controller's real decisions about GPUs, on a fake clock: how good and how quick they are."""

import random
from collections.abc import Iterator

from benchmarks.figure import Figure
from benchmarks.support.measure import seconds_of
from tests.controller.model_world import ModelWorld, gpus, model
from tests.controller.world import World
from towpath.wire.report import AppTraffic

SEEDS, REQUESTS, MODELS, DEVICES = range(5), 1000, 30, 8
MIXES = {24: (2, 4, 6, 8, 12, 16, 20), 80: (4, 8, 16, 20, 32, 40, 70)}
"""By the size of a device, the sizes that models are drawn from, in GiB."""
ROUNDS, NODES, APPS, REPLICAS = 7, 1000, 2000, 4


def _pooled_lru(sizes: dict[str, int], trace: list[str], capacity: int) -> int:
    loaded: dict[str, int] = {}
    cold_starts = 0
    for name in trace:
        cold_starts += loaded.pop(name, None) is None
        loaded[name] = sizes[name]
        while sum(loaded.values()) > capacity:
            del loaded[next(iter(loaded))]
    return cold_starts


def _cold_starts(device_gib: int, seed: int) -> tuple[int, int]:
    """Ours and pooled LRU's, from empty devices, for one request at a time by Zipf's law."""
    chance = random.Random(seed)
    sizes = {f"m{rank}": chance.choice(MIXES[device_gib]) for rank in range(MODELS)}
    trace = chance.choices(list(sizes), [1 / (rank + 1) for rank in range(MODELS)], k=REQUESTS)
    world = ModelWorld(*[gpus(*[device_gib] * (DEVICES // 2))] * 2)
    world.deploy(**{name: model(gib, idle_after=1) for name, gib in sizes.items()})
    world.run(10)
    world.deploy(**{name: model(gib, idle_after="1d") for name, gib in sizes.items()})
    assert not world.loaded()
    cold_starts = 0
    for name in trace:
        cold_starts += not world.targets(name)
        assert world.ask(name).replica
        world.run(2)
    return cold_starts, _pooled_lru(sizes, trace, DEVICES * device_gib)


def _report_waiting(world: World, waiting: dict[str, int]) -> None:
    report = world.nodes["n1"].report(world.now)
    traffic = {app: AppTraffic(waiting=count) for app, count in waiting.items()}
    world.deliver("n1", report.model_copy(update={"traffic": traffic}))


class _LargeWorld(World):
    def receive_groups(self, node) -> None:
        """Only the cursor, as a simulated node would read every target for each of its reports."""
        node.applied = self.feeds.cursor("TARGET_GROUPS")


def _full_cluster(newcomers: dict[str, object]) -> World:
    """Every device has one idle replica, and the newcomers are proven and stopped."""
    world = _LargeWorld(0)
    for _ in range(NODES):
        world.add_node(**gpus(*[24] * DEVICES))
    world.run(1)
    world.apply(**newcomers)
    world.run(8)
    scaling = {"min": 0, "max": REPLICAS, "idle_after": "1d", "scale_down_after": "1d"}
    residents = {f"m{number}": model(replicas=scaling) for number in range(APPS)}
    world.apply(**residents)
    _report_waiting(world, dict.fromkeys(residents, 2 * REPLICAS))
    world.editor.advance(world.now + 0.2, world.now + 0.2)
    world.step()
    world.run(4)
    assert sum(replica.ready for replica in world.state.replicas.values()) == NODES * DEVICES
    return world


def _decision_ms(world: World, app: str, waiting: dict[str, int]) -> float:
    """From the report of a held request to its evictions and reservation, ready to be stored."""
    # Earlier requests keep waiting. Otherwise this one would get their room, and evict nothing.
    waiting[app] = 1
    _report_waiting(world, waiting)
    elapsed_s = seconds_of(world.decide)
    assert any(event.reason.endswith(f"app {app}") for event in world.events("evict replica"))
    world.step()
    return elapsed_s * 1000


def run() -> Iterator[Figure]:
    for device_gib in MIXES:
        ours, pooled = zip(*(_cold_starts(device_gib, seed) for seed in SEEDS), strict=True)
        work = f"Cold starts in {REQUESTS:,} requests, on {DEVICES} devices of {device_gib} GiB"
        yield Figure(work, "", list(ours), "Pooled LRU", list(pooled), at_most=1.2)
    kinds = {"one": (1, "one GPU"), "all": (DEVICES, "all 8 GPUs of a node")}
    newcomers = {
        f"{kind}{turn}": model(gpus=devices, idle_after=1)
        for kind, (devices, _) in kinds.items()
        for turn in range(ROUNDS)
    }
    world, waiting = _full_cluster(newcomers), {}
    for kind, (_, needs) in kinds.items():
        times = [_decision_ms(world, f"{kind}{turn}", waiting) for turn in range(ROUNDS)]
        yield Figure(f"Evicting for {needs}, among {NODES:,} full nodes", "ms", times, at_most=50)
