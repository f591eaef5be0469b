"""Nothing keeps a GPU from a model that needs it: no request, load, client or silent agent."""

import pytest

from tests.controller.model_world import ModelWorld, gpus, model
from tests.controller.scheduler.test_eviction import world_with
from towpath.controller.nodes import membership

HANGS = {"START": "9999"}


def test_an_eviction_waits_for_a_request_however_long_and_the_newcomer_is_told_why():
    world = world_with(gpus(24), a=model(drain_timeout=5), b=model(start_timeout=60))
    world.ask("a", length_s=400)
    assert world.ask("b").refusal == (
        "the app is waiting for room: on n1, app a must leave first, "
        "once running requests have ended"
    )
    world.run(400)
    assert not world.events("stop replica")


def test_a_scale_down_waits_for_a_request_however_long():
    scaling = {"min": 1, "max": 2, "target_ongoing_requests": 2, "scale_down_after": 1}
    world = ModelWorld(gpus(24, 24))
    world.deploy(a=model(replicas=scaling, drain_timeout=5))
    for _ in range(3):
        world.send("a", length_s=10)
    world.run(10)
    for _ in range(2):
        world.send("a", length_s=100)
    world.run(60)
    assert world.states("a") == ["DRAINING", "RUNNING"]
    world.run(45)
    assert world.states("a") == ["RUNNING"]


def test_an_operators_drain_bounds_the_wait_of_an_evicted_replica():
    world = world_with(gpus(24), a=model(drain_timeout=5), b=model())
    world.ask("a", length_s=400)
    world.send("b")
    world.run(20)
    world.nodes["n1"].running.clear()  # The world would report the request as cut.
    world.command(membership.set_draining, "n1", True)
    world.run(8)
    assert world.states("a") == []


def test_an_eviction_is_called_off_when_its_client_has_left():
    world = world_with(gpus(24), a=model(), b=model())
    first = world.ask("a", length_s=400)
    world.send("b")
    world.run(15)
    assert world.states("a") == ["DRAINING"]

    world.nodes["n1"].held.clear()

    request = world.ask("a")
    assert request.replica == first.replica and request.waited_s <= 2
    assert (world.starts("a"), world.starts("b")) == (1, 0)


def test_a_new_model_that_nobody_asks_for_evicts_none_of_a_higher_priority():
    world = world_with(gpus(24), dear=model(priority=100))
    world.use("dear")
    world.apply(new=model(priority=-100, env=HANGS))
    world.run(60)
    assert (world.evicted(), world.app("new").state) == ([], "IDLE")


@pytest.mark.parametrize("priority", [0, 100])
def test_a_load_that_nobody_waits_for_yields_to_a_request(priority):
    world = world_with(gpus(24), asked=model(priority=priority))
    world.apply(new=model(env=HANGS))
    world.run(5)
    assert world.states("new") == ["STARTING"]
    assert world.ask("asked").waited_s <= 3
    world.run(60)
    assert world.starts("new") == 1


def test_a_hung_load_does_not_keep_a_crashed_neighbour_from_restarting():
    world = ModelWorld(gpus(24))
    world.deploy(old=model(8, least=1))
    world.apply(new=model(8, env=HANGS))
    world.run(5)
    crashed = next(p for p in world.nodes["n1"].processes.values() if p.order["app"] == "old")
    crashed.restart(world.now)

    world.run(5)

    assert (world.states("old"), world.states("new")) == (["RUNNING"], [])


def test_a_model_that_crashes_at_every_load_evicts_a_busy_one_only_once():
    world = world_with(gpus(24), busy=model())
    world.keep_busy("busy")
    world.run(15)
    world.apply(broken=model(env={"BROKEN": "1"}))
    world.keep_busy("broken", clients=1)
    world.run(200)
    assert world.evicted().count("busy") == 1
    assert all(each.replica for each in world.sent if each.app == "busy" and each.answered_at)
    assert "cannot start" in world.ask("broken").refusal


@pytest.mark.parametrize("silent_s", [6, 100])
def test_a_lost_agent_stops_no_swap_of_models_that_its_proxy_does_not_use(silent_s):
    world = world_with(gpus(24), {}, {}, a=model(), b=model())
    world.use("a")
    world.nodes["n2"].agent_runs = False
    world.run(silent_s)
    assert world.ask("b").waited_s < 10 and world.evicted() == ["a"]


@pytest.mark.parametrize("returns", [True, False])
def test_a_request_waits_for_the_room_of_a_silent_node_until_it_is_lost(returns):
    world = world_with({}, gpus(24), {}, a=model())
    world.nodes["n2"].agent_runs = False
    world.run(6)
    request = world.send("a")
    world.run(2)
    assert world.app("a").message == "waiting for room: node n2 is silent"
    world.nodes["n2"].agent_runs = returns
    world.answer(request)
    assert request.refusal == (None if returns else "no node has room for the app")
    assert 2 < request.waited_s < world.state.settings.node_timeout + 5


def test_a_lost_agent_stops_no_scale_down():
    world = ModelWorld(gpus(24), {}, {})
    world.deploy(a=model(idle_after=10))
    world.nodes["n2"].agent_runs = False
    world.run(25)
    assert world.states("a") == []


def test_a_model_that_is_in_use_through_a_proxy_without_an_agent_is_not_evicted():
    world = world_with(gpus(24), {}, {}, a=model(), b=model())
    world.use("a")
    world.nodes["n2"].agent_runs = False
    world.send("a", length_s=40, node="n2")
    world.run(6)
    request = world.send("b")
    world.run(30)
    assert world.evicted() == [] and "node n2, which is silent" in world.app("b").message
    assert world.answer(request).replica


def test_two_apps_with_one_fixed_port_evict_each_other():
    world = world_with(gpus(), a=model(0, port=8080), b=model(0, port=8080))
    world.use("a", "b", "a")
    assert world.evicted() == ["a", "b"]


def test_a_model_that_can_never_fit_writes_no_stream_of_events():
    world = ModelWorld(gpus(24))
    world.apply(huge=model(40))
    world.keep_busy("huge", clients=1)
    world.run(10)
    written = len(world.state.events)
    world.run(60)
    assert len(world.state.events) == written
