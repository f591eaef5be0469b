"""Commands and revisions, on a fake clock."""

import pytest
from pydantic import ValidationError

from tests.controller.world import World, spec
from towpath.controller.loop import step
from towpath.controller.loop.editor import MAX_EVENTS
from towpath.controller.nodes import load, membership
from towpath.controller.nodes.reports import LAST_FIRST_REPORT
from towpath.controller.state.records import NodeRecord
from towpath.controller.state.refusals import Conflict, Refusal
from towpath.controller.workloads import commands, placement
from towpath.spec.app import AppSpec
from towpath.wire.targets import ReplicaInfo

STATIC = AppSpec(targets=["10.9.9.9:80"])


@pytest.fixture
def world():
    world = World()
    world.apply(a=spec(replicas=2))
    world.settle()
    return world


def versions(world):
    return sorted(
        process.order["run"]["env"]["VERSION"]
        for node in world.nodes.values()
        for name, process in node.processes.items()
        if name in world.targets("a")
    )


def test_an_idle_cluster_and_a_repeated_apply_store_nothing(world):
    stored = world.store
    world.run(600)
    assert world.apply(a=spec(replicas=2))["a"].action == "unchanged"
    assert world.store is stored


def test_routes_counts_and_limits_restart_nothing(world):
    before = set(world.targets("a"))
    change = world.apply(a=spec(replicas=3, route="/x", max_ongoing_requests=2))["a"]
    world.settle()
    assert (change.action, change.restarts) == ("updated", 0)
    assert before < set(world.targets("a"))


def test_what_replicas_say_of_themselves_is_published_for_as_long_as_the_app_asks(world):
    info = ReplicaInfo(model_ids=["m"])
    for node in world.nodes.values():
        for process in node.processes.values():
            report = process.report(world.now).model_copy(update={"info": info})
            process.report = lambda now, report=report: report
    world.run(1)
    for fields, models in [({"info": "/info"}, ["m"]), ({}, None)]:
        world.apply(a=spec(replicas=2, **fields))
        assert [target.get("model_ids") for target in world.targets("a").values()] == [models] * 2


def test_an_apply_is_all_or_nothing_and_may_swap_routes(world):
    with pytest.raises(Refusal, match="in use by app a") as refusal:
        world.apply(b=spec(), c=spec(route="/a"))
    assert (refusal.type, list(world.state.apps)) == (Conflict, ["a"])
    world.apply(b=spec())
    world.apply(a=spec(route="/b"), b=spec(route="/a"))
    assert world.state.claims == {"/a": {"b": None}, "/b": {"a": None}}


def test_an_old_replica_leaves_only_after_the_new_one_was_healthy_for_min_healthy(world):
    world.apply(a=spec(2, replicas=2))
    world.run(5)
    assert versions(world) == ["1", "1", "2"]
    world.run(1)
    assert versions(world).count("1") == 1


def test_a_broken_revision_rolls_back_and_leaves_the_old_replicas(world):
    before = set(world.targets("a"))
    world.apply(a=spec(2, replicas=2, env={"BROKEN": "1"}))
    world.settle()
    app = world.app("a")
    assert (app.failed_revision, app.revision, set(world.targets("a"))) == (2, 1, before)
    assert "exited with code 1" in app.message


def test_rollbacks_walk_back_through_revisions_that_served(world):
    for version, env in [(2, {}), (3, {"BROKEN": "1"}), (4, {})]:
        world.apply(a=spec(version, replicas=2, env=env))
        world.settle()
    for version in "21":
        world.command(commands.rollback, "a")
        world.settle()
        assert versions(world) == [version] * 2
    with pytest.raises(Refusal, match="no earlier revision"):
        world.command(commands.rollback, "a")


def test_a_canary_is_held_through_a_controller_restart_until_it_is_promoted(world):
    world.apply(a=spec(2, replicas=2, canary="10%"))
    world.settle()
    world.start_controller()
    world.run(300)
    assert (world.app("a").state, versions(world)) == ("CANARY", ["1", "2"])
    assert world.feeds.value("TARGET_GROUPS")["a/http"]["canary"] == {"revision": 2, "percent": 10}
    world.command(commands.promote, "a")
    world.settle()
    assert versions(world) == ["2", "2"]


def test_a_canarys_progress_counts_its_own_replicas(world):
    world.apply(a=spec(1, replicas=4))
    world.settle()
    world.apply(a=spec(2, replicas=4, canary="10%", env={"START": "60"}))
    world.run(5)
    assert "0 of 1 new replicas" in world.app("a").message


def test_an_app_always_has_a_target_on_its_way_to_static_targets_and_back(world):
    for new, count in [(STATIC, 1), (spec(2, replicas=2, env={"START": "4"}), 2)]:
        world.apply(a=new)
        for _ in range(30):
            assert world.targets("a")
            world.tick()
        assert len(world.targets("a")) == count


def test_an_idle_app_stops_and_a_waiting_request_or_a_client_wakes_it():
    world = World()
    world.apply(a=spec(replicas={"min": 0, "max": 3, "idle_after": 5}, env={"START": "20"}))
    world.run(22)
    assert world.app("a").state == "RUNNING"
    world.run(10)
    assert world.app("a").state == "IDLE"
    world.nodes["n2"].waiting = {"a": 5}
    world.run(1)
    assert world.app("a").desired == 3
    world.nodes["n2"].waiting = {}
    world.run(40)
    assert world.app("a").state == "IDLE"
    world.command(load.wake, "a")
    assert world.app("a").desired == 1


def test_an_app_is_not_scaled_down_while_a_proxy_without_an_agent_uses_it():
    world = World()
    world.apply(a=spec(replicas={"min": 0, "max": 3, "idle_after": 20}))
    world.settle()
    [target] = world.targets("a").values()
    world.nodes["n3"].requests.append((f"{target['ip']}:{target['port']}", "a", world.now + 600))
    world.nodes["n3"].agent_runs = False
    world.run(600)
    assert world.app("a").desired == 1
    world.nodes["n3"].agent_runs = True
    world.run(25)
    assert world.app("a").desired == 0


def test_an_app_is_not_taken_for_idle_on_figures_from_before_a_pause():
    world = World()
    world.apply(a=spec(replicas={"min": 0, "max": 3, "idle_after": 20}))
    world.settle()
    world.nodes["n2"].waiting = {"a": 1}
    world.pause(30)
    world.run(5)
    assert not world.events("drain replica")


@pytest.mark.extended
def test_revisions_events_and_views_stay_bounded(world):
    for version in range(2, 130):
        world.apply(a=spec(version, replicas=2, min_healthy=0, max_surge=2))
        world.settle()
    assert len(world.state.apps["a"].revisions) == 10
    assert len(world.feeds.value("EVENTS")) == len(world.state.events) == MAX_EVENTS
    world.command(commands.delete, "a")
    world.run(30)
    state = world.state
    about_apps = [
        entries
        for memory, entries in state.memory.items()
        if memory.about is not NodeRecord and memory is not LAST_FIRST_REPORT
    ]
    assert not any([*about_apps, state.quarantined_ports])
    assert all(path.startswith("node/") for path in state.stamps)


def test_an_app_has_all_of_idle_after_once_it_is_ready():
    world = World()
    world.apply(a=spec(replicas={"min": 0, "max": 1, "idle_after": 20}, env={"START": "19"}))
    world.settle()
    world.run(19)
    assert world.app("a").state == "RUNNING"


def test_an_app_made_again_under_its_name_inherits_no_load():
    world = World()
    app = spec(replicas={"min": 1, "max": 9})
    world.apply(a=app)
    world.settle()
    world.nodes["n1"].waiting = {"a": 6}
    world.nodes["n1"].requests.append(("10.0.0.1:30000", "a", world.now + 30))
    world.run(2)
    world.command(commands.delete, "a")
    world.nodes["n1"].waiting = {}
    world.run(2)
    world.apply(a=app)
    world.settle()
    assert (world.app("a").desired, world.app("a").waiting, world.app("a").requests) == (1, 0, 0)


def test_the_load_of_a_forgotten_node_is_forgotten():
    world = World()
    world.apply(a=spec(replicas={"min": 1, "max": 2, "scale_down_after": 20}))
    world.nodes["n3"].waiting = {"a": 4}
    world.run(30)
    world.nodes["n3"].power_off()
    world.run(6)
    world.command(membership.forget, "n3")
    world.run(25)
    assert world.app("a").desired == 1


@pytest.mark.parametrize("fields", [{"canary": "99.9999999%"}, {"memory": "9999999TB"}])
def test_a_spec_that_could_not_be_read_back_is_not_stored(world, fields):
    with pytest.raises((Refusal, ValidationError), match=next(iter(fields))):
        world.apply(a=spec(**fields))
    world.start_controller()
    assert world.state.apps["a"].spec == spec(replicas=2)


def test_a_fault_in_one_apps_decisions_holds_up_no_other(world, monkeypatch):
    def reserve(state, app, place):
        yield from real(state, app, place)
        assert app.name != "cursed"

    real = placement.reserve
    with monkeypatch.context() as patched:
        patched.setattr(placement, "reserve", reserve)
        patched.setattr(world, "decide", lambda: step.decide(world.editor))
        world.apply(cursed=spec(), b=spec())
        world.run(3)
        assert (world.app("cursed").blocked, world.app("cursed").replicas) == (True, {})
        assert world.app("b").state == "RUNNING"
    world.settle()
    assert world.app("cursed").state == "RUNNING"


def test_decisions_that_never_come_to_rest_are_a_fault_and_not_a_hang(world, monkeypatch):
    monkeypatch.setitem(step._WORK, "app", lambda editor, name: editor.agenda.add("app", name))
    world.editor.agenda.add("app", "a")
    assert [topic for topic, _ in step.decide(world.editor)] == [("app", "a")]
    assert world.app("a").blocked


def test_a_limit_is_refused_where_several_built_in_proxies_would_each_apply_it():
    world = World(0)
    world.add_node(proxy="builtin")
    world.run(4)
    assert not world.apply(a=spec(max_ongoing_requests=1))["a"].warnings
    world.add_node(proxy="builtin")
    world.run(4)
    assert "each applies max_ongoing_requests" in world.app("a").notes[0]
    with pytest.raises(Conflict, match="cannot hold"):
        world.apply(b=spec(max_ongoing_requests=1))
