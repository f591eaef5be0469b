"""What the leader does for others while a step is at work. Each test holds the step's thread."""

import asyncio
import itertools
import json
import threading
import time
from contextlib import asynccontextmanager
from copy import deepcopy

import pytest

from tests.controller.world import World, spec
from towpath.controller.loop import shared_state
from towpath.controller.loop.editor import Editor
from towpath.controller.loop.leader import Leader
from towpath.controller.loop.metrics import Metrics
from towpath.controller.nodes.reports import node_report
from towpath.controller.publish.status import status
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.formats import parse_records
from towpath.controller.state.refusals import Conflict, TryAgain
from towpath.controller.workloads import commands

PATIENCE_S = 30


class Store:
    leading = True

    def __init__(self):
        self.commits = []

    async def commit(self, writes):
        self.commits.append(writes)


class Pause:
    """Wraps a function so that it stands still after its work, until it is released."""

    def __init__(self, work):
        self._work, self._reached, self._released = work, threading.Event(), threading.Event()
        self.release = self._released.set

    def __call__(self, state):
        result = self._work(state)
        self._reached.set()
        assert self._released.wait(PATIENCE_S), "the event loop could not go on"
        return result

    async def reached(self):
        assert await asyncio.to_thread(self._reached.wait, PATIENCE_S)


@pytest.fixture
def world():
    world = World(1, node_timeout=3600)
    world.apply(old=spec())
    world.settle()
    return world


@asynccontextmanager
async def leading(world):
    state = ClusterState(parse_records(world.store), world.settings, time.monotonic(), time.time())
    leader = Leader(store := Store(), Editor(state), Metrics())
    await leader.begin()
    task = asyncio.create_task(leader.run())
    try:
        async with asyncio.timeout(2 * PATIENCE_S):
            yield leader, store, task
    finally:
        leader.end()
        await asyncio.wait([task])


def apps_in_status(state):
    return set(status(state, with_output=False).apps)


def apply_two(state):
    return commands.apply(state, {"a": spec(), "b": spec()})


async def test_during_an_apply_readers_see_none_of_it_and_afterwards_all(world):
    async with leading(world) as (leader, store, _):
        applying = asyncio.create_task(
            leader.command(apply_two, pause := Pause(lambda _: (effect for effect in ())))
        )
        await pause.reached()
        assert await leader.read(apps_in_status) == {"old"}
        assert await leader.read_all(apps_in_status) == {"old"}
        polled = json.loads(await leader.feeds.poll("TARGET_GROUPS", None, 0, False))
        assert list(polled["value"]) == ["old/http"]
        waiting = leader.feeds.poll("TARGET_GROUPS", polled["cursor"], 2 * PATIENCE_S, True)
        waiting = asyncio.create_task(waiting)
        pause.release()
        await applying
        assert await leader.read(apps_in_status) == {"old", "a", "b"}
        assert list(json.loads(await waiting)["patches"][0]) == ["a/http", "b/http"]
        assert {"app/a", "app/b"} <= next(w for w in store.commits if "app/a" in w).keys()


async def test_reports_are_answered_during_a_step_and_taken_in_after_it(world):
    node = world.nodes["n1"]
    async with leading(world) as (leader, _, _):
        applying = asyncio.create_task(
            leader.command(apply_two, pause := Pause(lambda _: (effect for effect in ())))
        )
        await pause.reached()
        for _ in range(3):
            receipt = await leader.receive("n1", last := node.report(world.now))
            assert receipt.cluster == "c"
        assert node_report(leader.state, "n1") is None
        pause.release()
        await applying
        assert node_report(leader.state, "n1") is last


async def test_a_step_ends_even_if_news_comes_faster_than_its_slices_take_it(world, monkeypatch):
    monkeypatch.setattr(shared_state, "_SLICE_S", -1)
    taken, numbers = [], itertools.count()
    async with leading(world) as (leader, _, _):

        def send():
            for number in itertools.islice(numbers, 3):
                leader.observe(lambda _, number=number: taken.append(number) or ())

        applying = asyncio.create_task(
            leader.command(apply_two, pause := Pause(lambda _: (effect for effect in ())))
        )
        await pause.reached()
        send()
        pause.release()
        while not applying.done():
            before = len(taken)
            await asyncio.sleep(0)
            if len(taken) > before:  # The leader is catching up.
                send()
        assert taken == list(range(next(numbers))) and len(taken) > 3


async def test_a_long_read_delays_no_change_and_sees_none(world):
    async with leading(world) as (leader, _, _):
        pause = Pause(lambda state: state)
        reading = asyncio.create_task(leader.read_all(lambda s: apps_in_status(pause(s))))
        await pause.reached()
        await leader.command(apply_two)
        await leader.command(lambda state: commands.delete(state, "old"))
        pause.release()
        assert await reading == {"old"}


async def test_a_refused_command_leaves_the_others_of_its_step(world):
    async with leading(world) as (leader, _, _):
        clash = {"c": spec(), "d": spec(route="/old")}
        refused, done = await asyncio.gather(
            leader.command(lambda state: commands.apply(state, clash)),
            leader.command(apply_two),
            return_exceptions=True,
        )
        assert isinstance(refused, Conflict) and set(done) == {"a", "b"}
        assert await leader.read(lambda state: set(state.apps)) == {"old", "a", "b"}


async def test_a_term_that_ends_during_a_step_stores_nothing_and_shows_nothing(world):
    async with leading(world) as (leader, store, running):
        applying = asyncio.create_task(
            leader.command(apply_two, pause := Pause(lambda _: (effect for effect in ())))
        )
        await pause.reached()
        running.cancel()
        with pytest.raises(TryAgain):
            await applying
        with pytest.raises(TryAgain):
            await leader.read(apps_in_status)
        pause.release()
    assert not any("app/a" in writes for writes in store.commits)


def test_a_copy_and_its_state_do_not_change_each_other(world):
    def shown(state):
        return status(state, with_output=True), state.records(), deepcopy(state.claims)

    before, copy = shown(world.state), world.state.copy()
    dry_run = world.state.copy()
    Editor(dry_run).apply(commands.apply(dry_run, {"new": spec()}, prune=True))
    assert set(dry_run.apps) == {"new"}
    assert shown(world.state) == before
    assert world.editor.agenda.next_at > world.now and not world.editor.journal

    world.apply(old=spec(2, replicas=3), other=spec())
    world.run(2)
    assert shown(world.state) != before
    assert shown(copy) == before


async def test_asking_for_a_revision_that_is_not_kept_is_an_error_and_not_a_hang(world):
    """A future cannot take a thread's StopIteration, so whoever awaits it would wait for ever."""
    async with leading(world) as (leader, _, _):
        with pytest.raises(KeyError, match="no revision 9"):
            await leader.read_all(lambda state: state.apps["old"].run(9))
