"""Recent traffic and the comparison of revisions, on a fake clock."""

import pytest

from tests.controller.fake_nodes import FakeNode
from tests.controller.world import World, spec
from towpath.wire.report import AppTraffic, Counts


class BusyNode(FakeNode):
    """Its proxy serves `rates` requests a second by revision, and reports all that are new."""

    rates = None
    counted_until = 0.0

    def report(self, now):
        seconds, self.counted_until = now - self.counted_until, now
        counts = {n: Counts(requests=round(r * seconds)) for n, r in (self.rates or {}).items()}
        traffic = AppTraffic(total=sum(counts.values(), Counts()), revisions=counts)
        return super().report(now).model_copy(update={"traffic": {"chat": traffic}})


class BusyWorld(World):
    node_type = BusyNode


@pytest.fixture
def world():
    world = BusyWorld(node_count=1)
    world.apply(chat=spec())
    world.settle()
    world.nodes["n1"].rates = {1: 20}
    world.run(20)
    return world


def rates(world, seconds):
    traffic = world.intake.traffic.recent(world.state, ["chat", "unknown"])
    assert traffic.apps == {"chat": traffic.total}
    counts = traffic.total.requests[-seconds // traffic.step_s :]
    return [count and round(count / traffic.step_s) for count in counts]


def test_the_history_has_five_minutes_and_stays_bounded(world):
    assert rates(world, 300)[0] is None
    world.run(700)
    assert rates(world, 300) == [20] * 150
    assert len(world.intake.traffic._steps) <= 300


def test_a_pause_of_the_controller_is_a_gap_and_no_burst(world):
    world.pause(30)
    world.run(10)
    assert set(rates(world, 50)) == {20, None}
    assert rates(world, 50)[0] == rates(world, 50)[-1] == 20


def test_a_new_leader_knows_nothing_of_the_time_before_it(world):
    world.now += 30
    world.start_controller()
    world.run(10)
    assert set(rates(world, 300)) == {20, None}


def test_what_a_node_kept_while_it_was_cut_off_is_spread_over_that_time(world):
    world.nodes["n1"].reachable = False
    world.run(8)
    world.nodes["n1"].reachable = True
    world.run(8)
    assert set(rates(world, 24)) == {20}


def test_a_canary_is_compared_over_the_time_in_which_it_had_its_share(world):
    def share():
        revisions = world.app("chat").revisions
        return revisions[2].requests / (revisions[1].requests + revisions[2].requests)

    node = world.nodes["n1"]
    world.apply(chat=spec(2, canary="20%"))
    while not world.app("chat").revisions[2].replicas:
        assert world.app("chat").revisions[1].requests == 0
        world.tick()
    node.rates = {1: 16, 2: 4}
    world.run(10)
    assert share() == pytest.approx(0.2, abs=0.02)

    world.apply(chat=spec(2, canary="40%"))
    changed_at, node.rates = world.now, {1: 12, 2: 8}
    world.run(10)
    assert share() == pytest.approx(0.4)
    assert world.app("chat").compared_since == pytest.approx(changed_at, abs=1)
