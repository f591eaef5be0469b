"""Apps with `models`: what is published for them, what conflicts, and what `apply` warns of."""

import pytest

from tests.controller.world import World, spec
from towpath.controller.publish.models import models
from towpath.controller.state.refusals import Conflict
from towpath.controller.workloads import commands
from towpath.wire.endpoint import served_names
from towpath.wire.targets import TargetGroup


def group(world, app):
    return TargetGroup.model_validate(world.feeds.value("TARGET_GROUPS")[f"{app}/http"])


def test_an_app_with_models_has_no_route_of_its_own():
    world = World(1)
    changes = world.apply(chat=spec(models=["small", "gpt"]), web=spec(route="/chat"))
    assert changes["chat"].warnings == changes["web"].warnings == []
    chat = group(world, "chat")
    assert (chat.models, chat.endpoint_only) == (["small", "gpt"], True)
    assert chat.route_prefix == world.app("chat").route == "/v1"
    assert not {"models", "endpoint_only"} & world.feeds.value("TARGET_GROUPS")["web/http"].keys()


def test_a_route_beside_models_needs_a_key_unless_the_app_opens_it():
    world = World(1)
    assert world.apply(chat=spec(models=["m"], route="/chat"))["chat"].warnings == []
    chat = group(world, "chat")
    assert (chat.route_prefix, chat.endpoint_only, chat.route_needs_key) == ("/chat", None, True)
    both = {"models": ["n"], "protocols": ["http", "grpc"]}
    (warning,) = world.apply(both=spec(**both))["both"].warnings
    assert "gRPC calls to app both are refused once a key exists" in warning
    assert world.apply(both=spec(**both, needs_key=False))["both"].warnings == []
    assert group(world, "both").route_needs_key is None


def test_the_paths_of_sleep_are_hidden_except_those_that_serve_models():
    world = World(1)
    wake = ["POST /Admin//wake_up", "POST /v1/completions"]
    world.apply(a=spec(sleep={"request": "POST /sleep?level=1", "wake": wake}), b=spec())
    assert group(world, "a").hidden_paths == ["/admin/wake_up", "/sleep"]
    assert group(world, "b").hidden_paths is None


def test_a_model_belongs_to_one_app_and_can_move_in_one_apply():
    world = World(1)
    world.apply(a=spec(models=["m"]))
    with pytest.raises(Conflict, match="'m' is in use by app a") as refusal:
        world.apply(b=spec(models=["n", "m"]))
    assert refusal.value.field == "apps.b.models"
    world.apply(b=spec(models=["m"]), a=spec(models=["n"]))
    assert world.state.models == {"m": {"b": None}, "n": {"a": None}}
    world.command(commands.delete, "b")
    assert world.state.models == {"n": {"a": None}}


@pytest.mark.parametrize("first", ["chat", "old"])
def test_an_app_on_the_route_of_the_endpoint_conflicts_with_models(first):
    apps = {"chat": spec(models=["m"]), "old": spec(route="/v1")}
    world = World(1)
    world.apply(**{first: apps[first]})
    with pytest.raises(Conflict, match="--gateway-route"):
        world.apply(**{name: each for name, each in apps.items() if name != first})
    moved = World(1, gateway_route="/llm")
    moved.apply(**apps)
    assert group(moved, "chat").route_prefix == "/llm"


def test_status_tells_when_a_new_setting_puts_the_endpoint_on_the_route_of_an_app():
    world = World(1, gateway_route="/llm")
    world.apply(chat=spec(models=["m"]), old=spec(route="/v1"))
    world.settings = world.settings.model_copy(update={"gateway_route": "/v1"})
    world.start_controller()
    assert "app old has the route /v1" in world.app("chat").notes[-1]


def test_apply_warns_when_the_endpoint_takes_its_route_from_an_app():
    world = World(1)
    assert world.apply(site=spec(route="/"))["site"].warnings == []
    changes = world.apply(
        chat=spec(models=["m"]), deep=spec(route="/v1/files"), host=spec(hosts=["a.example"])
    )
    assert "and not to app site" in changes["chat"].warnings[0]
    assert changes["deep"].warnings == changes["host"].warnings == []
    assert world.apply(site=spec(route="/"))["site"].warnings == changes["chat"].warnings


def test_new_models_restart_nothing_and_a_new_served_model_is_a_revision():
    world = World(1)
    world.apply(chat=spec(models=["m"], replicas=3, canary="10%"))
    world.settle()
    assert world.apply(chat=spec(models=["n"], replicas=3))["chat"].action == "updated"
    assert served_names(group(world, "chat")) == {None: 1}

    world.apply(chat=spec(models=["n"], served_model="big", replicas=3, canary="10%"))
    world.settle()
    assert served_names(group(world, "chat")) == {None: pytest.approx(0.9), "big": 0.1}
    world.command(commands.promote, "chat")
    world.settle()
    assert served_names(group(world, "chat")) == {"big": 1}


def test_a_model_that_no_request_would_wake_is_stopped_and_not_idle():
    world, wakes = World(), {"min": 0, "max": 1, "idle_after": 0}
    world.apply(a=spec(models=["a"], replicas=0), b=spec(models=["b"], replicas=wakes))
    world.settle()
    assert [each.state for each in models(world.state, with_output=False)] == ["STOPPED", "IDLE"]
