"""`prepare`, `port`, `nodes` and nodes where a revision fails, on a fake clock."""

from dataclasses import dataclass, field

import pytest

from tests.controller.fake_nodes import FakeNode, Process
from tests.controller.world import World, spec
from towpath.controller.loop import step
from towpath.controller.workloads import commands
from towpath.wire.report import Failure, PreparationReport

PREPARE_S = 20


@dataclass
class Node(FakeNode):
    """`prepare` takes PREPARE_S. On a `broken` node it fails, and so do replicas."""

    broken: bool = False
    prepared_since: dict = field(default_factory=dict)

    def process_type(self, order, now):
        env = order["run"]["env"] | ({"BROKEN": "1"} if self.broken else {})
        return Process(order | {"run": order["run"] | {"env": env}}, now)

    def report(self, now):
        reports = {}
        for key in self.assignment.get("prepare", {}):
            age_s = now - self.prepared_since.setdefault(key, now)
            failures = int(age_s) if self.broken else 0
            reports[key] = PreparationReport(
                done=age_s >= PREPARE_S and not self.broken,
                failures=failures,
                failure=Failure(cause="exited with code 1") if failures else None,
            )
        return super().report(now).model_copy(update={"preparations": reports})


class Nodes(World):
    node_type = Node

    def __init__(self, count, *, broken=(), **facts):
        super().__init__(0)
        for _ in range(count):
            node = self.add_node(**facts)
            node.broken = node.name in broken
        self.run(4)

    def places(self, app="a"):
        return sorted(target["node"] for target in self.targets(app).values())

    def nodes_of(self, action):
        return [event.node for event in self.events(action)]

    def group(self, app="a"):
        return self.feeds.value("TARGET_GROUPS")[f"{app}/http"]


@pytest.mark.parametrize("prepare", [None, "download"])
def test_a_start_is_tried_on_two_other_nodes_and_the_next_prefers_where_it_ran(prepare):
    world = Nodes(4, broken=["n1", "n2"])
    world.apply(a=spec(prepare=prepare))
    world.settle()
    assert world.places() == ["n3"]
    assert "node n1 is avoided" in world.app("a").notes[0]

    world.command(commands.scale, "a", 0)
    world.settle()
    world.start_controller()
    world.command(commands.scale, "a", 1)
    world.settle()
    assert world.nodes_of("start replica")[-2:] == ["n3", "n3"]
    assert world.nodes_of("start preparing") == (["n1", "n2", "n3"] if prepare else [])


@pytest.mark.parametrize("prepare", [None, "download"])
def test_what_fails_everywhere_is_reported_after_three_nodes(prepare):
    world = Nodes(6, broken=[f"n{number}" for number in range(1, 7)])
    world.apply(a=spec(prepare=prepare, replicas={"min": 0, "max": 1}))
    world.run(12)
    assert (world.app("a").state, world.app("a").blocked) == ("FAILED", True)
    assert world.group()["unavailable"].startswith("the app cannot start: it ")
    world.run(100)
    assert world.nodes_of("start preparing" if prepare else "start replica") == ["n1", "n2", "n3"]


def test_a_report_that_arrives_while_a_step_is_stored_refuses_no_held_request():
    world = Nodes(2, broken=["n1"])
    world.apply(a=spec(replicas={"min": 0, "max": 1}))
    world.run(2)
    assert world.nodes_of("start replica") == ["n1"]
    world.editor.agenda.add("app", "a")
    world.decide()
    world.deliver("n1", world.nodes["n1"].report(world.now + 2))
    step.publish(world.editor, world.feeds)
    assert world.group()["unavailable"] == "the app is starting"


@pytest.mark.parametrize("unavailable", [0, 1])
def test_a_revision_that_cannot_be_prepared_is_rolled_back_and_stops_nothing(unavailable):
    world = Nodes(2)
    world.apply(a=spec())
    world.settle()
    for node in world.nodes.values():
        node.broken = True
    world.apply(a=spec(2, prepare="download", max_unavailable=unavailable))
    world.settle()
    assert "was rolled back, as it cannot be prepared on n2" in world.app("a").message
    assert (world.events("drain replica"), world.state.preparations) == ([], {})


def test_replicas_gather_on_the_one_node_that_works_and_stay_there():
    world = Nodes(6, broken=[f"n{number}" for number in range(2, 7)])
    world.apply(a=spec(replicas=2))
    world.settle()
    starts = len(world.events("start replica"))
    world.run(100)
    assert (world.places(), len(world.events("start replica"))) == (["n1", "n1"], starts)


def test_a_replica_that_was_ready_and_cannot_start_again_is_tried_on_another_node():
    """gunicorn listens, and so is ready, before it finds that its code is missing."""
    world = Nodes(2)
    world.apply(a=spec())
    world.settle()
    node = world.nodes["n1"]
    node.broken = True
    for name, process in node.processes.items():
        node.processes[name] = node.process_type(process.order, world.now)
    world.run(30)
    assert world.places() == ["n2"]


def test_an_avoided_node_is_used_when_no_other_is_left():
    world = Nodes(2, broken=["n1"])
    world.apply(a=spec())
    world.settle()
    world.nodes["n1"].broken = False
    world.nodes["n2"].power_off()
    world.run(100)
    assert world.places() == ["n1"]


def test_each_node_prepares_once_also_across_a_controller_restart():
    world = Nodes(2)
    world.apply(a=spec(prepare="download", replicas=5, start_timeout=5))
    world.run(PREPARE_S / 2)
    assert (world.app("a").state, world.app("a").message) == ("DEPLOYING", "prepare runs on n1, n2")
    world.start_controller()
    world.settle()
    assert len(world.places()) == 5
    assert [len(node.prepared_since) for node in world.nodes.values()] == [1, 1]
    world.command(commands.delete, "a")
    assert world.state.preparations == {}


def test_a_preparation_on_a_lost_node_moves_on():
    world = Nodes(3)
    world.apply(a=spec(prepare="download"))
    world.nodes["n1"].power_off()
    world.settle()
    assert world.places() == ["n2"]


@pytest.mark.parametrize(
    "fields",
    [{"gpus": 1, "max_unavailable": 1}, {"max_unavailable": 1, "max_surge": 0}, {"port": 80}],
)
def test_the_old_revision_serves_during_prepare_even_if_it_must_stop_first(fields):
    world = Nodes(1, gpus=["0"])
    world.apply(a=spec(**fields))
    world.settle()
    old = world.targets("a")
    world.apply(a=spec(2, prepare="download", **fields))
    world.run(PREPARE_S - 1)
    assert world.targets("a") == old
    world.settle()
    assert [target["revision"] for target in world.targets("a").values()] == [2]


def test_prepare_neither_takes_a_gpu_nor_evicts_from_one():
    world = Nodes(1, gpus=["0"])
    world.apply(a=spec(gpus=1, prepare="download"))
    world.apply(b=spec(gpus=1, replicas={"min": 0, "max": 1}))
    world.run(PREPARE_S - 1)
    assert (world.places("b"), world.events("evict replica")) == (["n1"], [])
    world.settle()
    assert (world.places("a"), world.places("b")) == (["n1"], [])


def test_a_rollout_with_a_fixed_port_uses_a_free_node_before_it_stops_anything():
    world = Nodes(3)
    world.apply(a=spec(port=80, replicas=2))
    world.settle()
    world.apply(a=spec(2, port=80, replicas=2, env={"START": "3"}))
    while not world.app("a").settled:
        world.tick()
        assert len(set(world.places())) == len(world.places()) >= 2


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("env", [{"START": "3"}, {"BROKEN": "1"}])
def test_without_a_free_node_one_replica_at_a_time_stops_first_and_requests_are_held(count, env):
    world = Nodes(count)
    world.apply(a=spec(port=80, replicas=count))
    world.settle()
    world.apply(a=spec(2, port=80, replicas=count, env=env))
    for _ in range(200):
        world.tick()
        assert len(world.places()) >= count - 1
        assert world.group()["hold_s"] > 600
    found = {(target["port"], target["revision"]) for target in world.targets("a").values()}
    assert (len(world.places()), found) == (count, {(80, 1 if "BROKEN" in env else 2)})


def test_nothing_stops_for_a_revision_that_would_not_fit_in_its_place():
    world = Nodes(1)
    world.apply(a=spec(port=80))
    world.settle()
    world.apply(a=spec(2, port=80, gpus=8))
    world.run(30)
    assert (world.places(), world.app("a").blocked) == (["n1"], True)


def test_a_fixed_port_goes_to_another_app_only_after_its_quarantine():
    world = Nodes(1)
    world.apply(a=spec(port=80), b=spec(port=80), c=spec(port=8000))
    world.run(5)
    assert "n1 has replica a-" in world.app("b").message
    assert "n1 uses port 8000 for Towpath itself" in world.app("c").message
    world.command(commands.delete, "a")
    world.run(3)
    assert "n1 has port 80 in quarantine" in world.app("b").message
    world.run(100)
    assert world.places("b") == ["n1"]


def test_nodes_pins_by_name_and_a_change_moves_replicas_without_a_revision():
    world = Nodes(3)
    world.apply(a=spec(nodes=["n2"], replicas=2), b=spec(nodes=["n9"]))
    world.run(5)
    assert world.places() == ["n2", "n2"]
    assert "no node is named n9" in world.app("b").message
    assert world.apply(a=spec(nodes=["n3"], replicas=2))["a"].action == "updated"
    world.run(60)
    assert world.places() == ["n3", "n3"]
