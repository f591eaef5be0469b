"""Reports that are recognized without being parsed."""

import pytest

from tests.controller.world import World, spec
from towpath.controller.nodes import heartbeats


@pytest.fixture
def world():
    world = World(2)
    world.apply(chat=spec(replicas=2))
    world.settle()
    first = next_report(world)
    world.observe(heartbeats.remember, "n1", first.model_dump_json().encode(), first)
    return world


def next_report(world, **fields):
    return world.nodes["n1"].report(world.now).model_copy(update={"cluster": "c", **fields})


def recognized(world, report, node="n1"):
    return heartbeats.recognize(world.state, node, report.model_dump_json().encode())


def test_a_report_with_only_new_numbers_is_recognized_as_an_agent_encodes_it(world):
    report = next_report(world, sequence=1000, acknowledged=998)
    assert report.replicas and recognized(world, report) == report


@pytest.mark.parametrize(
    "change", [{"cluster": "d"}, {"session": "2"}, {"replicas": {}}, {"error": "full"}]
)
def test_a_report_with_any_other_change_is_not(world, change):
    assert recognized(world, next_report(world, **change)) is None


def test_one_node_s_report_is_not_taken_for_another_s(world):
    assert recognized(world, next_report(world), "n2") is None
