"""A new route takes another app's paths only once it can serve them."""

import pytest

from tests.controller.world import World, spec
from towpath.controller.workloads import commands

SLOW = {"START": "5"}


@pytest.fixture
def world():
    world = World(1)
    world.apply(old=spec(route="/api"))
    world.settle()
    return world


def group(world, app):
    return world.feeds.value("TARGET_GROUPS")[f"{app}/http"]


@pytest.mark.parametrize(
    "claim",
    [
        {"route": "/api/v2"},
        {"route": "/api", "hosts": ["a.example"]},
        {"route": "/", "hosts": ["a.example"]},
    ],
)
def test_an_overlapping_route_is_published_with_its_first_target(world, claim):
    world.apply(new=spec(env=SLOW, **claim))
    world.start_controller()
    while not group(world, "new")["targets"]:
        assert group(world, "new")["route_prefix"] == "/-/pending/new"
        assert world.app("new").notes == [
            "until this app is ready, app old goes on answering at its route"
        ]
        world.tick()
    assert group(world, "new")["route_prefix"] == claim["route"]
    assert world.app("new").notes == []


@pytest.mark.parametrize("claim", [{"route": "/apiary"}, {"route": "/"}])
def test_a_route_that_takes_no_paths_is_published_at_once(world, claim):
    world.apply(new=spec(env=SLOW, **claim))
    assert group(world, "new")["route_prefix"] == claim["route"]
    assert "hold_s" not in group(world, "new")


@pytest.mark.parametrize(
    ("host", "route", "waits"),
    [
        ("a.example", "/shop", True),
        ("a.example", "/shop/cart", True),
        ("a.example", "/", True),
        ("a.example", "/blog", False),
        ("a.b.example", "/shop", False),
        ("*.example", "/blog", False),
    ],
)
def test_a_host_takes_paths_from_its_wildcard_only_once_it_can_serve(world, host, route, waits):
    world.apply(old=spec(route="/shop", hosts=["*.example"]))
    world.settle()
    world.apply(new=spec(env=SLOW, route=route, hosts=[host]))
    assert group(world, "new")["route_prefix"] == ("/-/pending/new" if waits else route)


def test_an_app_that_cannot_start_never_takes_the_paths(world):
    world.apply(new=spec(env={"BROKEN": "1"}, route="/api/v2"))
    world.run(30)
    assert world.app("new").state == "FAILED"
    assert group(world, "new")["route_prefix"] == "/-/pending/new"


def test_a_route_that_was_taken_stays_when_its_app_is_scaled_to_zero(world):
    world.apply(new=spec(route="/api/v2"))
    world.settle()
    world.apply(new=spec(route="/api/v2", replicas=0))
    world.settle()
    assert group(world, "new")["route_prefix"] == "/api/v2"


def test_requests_are_held_when_the_app_that_served_them_goes(world):
    world.apply(new=spec(env=SLOW, route="/api/v2"))
    world.command(commands.delete, "old")
    assert group(world, "new")["route_prefix"] == "/api/v2"
    assert group(world, "new")["hold_s"] > 600


def test_requests_are_held_when_an_app_is_renamed(world):
    world.command(commands.apply, {"new": spec(env=SLOW, route="/api")}, prune=True)
    assert group(world, "new")["route_prefix"] == "/api"
    assert group(world, "new")["hold_s"] > 600
    world.settle()
    assert "hold_s" not in group(world, "new")


def test_static_targets_take_a_route_once_one_accepts_and_fail_while_none_does(world):
    targets, node = ["10.9.9.8:80", "10.9.9.9:80"], world.nodes["n1"]
    node.refusing = set(targets)
    world.apply(new=spec(route="/api/v2").model_copy(update={"command": None, "targets": targets}))
    assert (world.app("new").state, world.app("new").settled) == ("DEPLOYING", False)
    world.start_controller()
    world.run(2)
    assert (world.app("new").state, world.app("new").blocked) == ("FAILED", True)
    assert group(world, "new")["route_prefix"] == "/-/pending/new"

    node.refusing = {targets[0]}
    world.settle(2)
    assert (world.app("new").state, group(world, "new")["route_prefix"]) == ("RUNNING", "/api/v2")

    node.refusing = set(targets)
    world.run(1)
    assert (world.app("new").state, group(world, "new")["route_prefix"]) == ("FAILED", "/api/v2")
