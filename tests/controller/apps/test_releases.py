"""No app may use what some agent cannot read."""

import pytest

from tests.controller.model_world import ModelWorld, gpus
from tests.controller.world import World, spec
from towpath.controller.apps import commands
from towpath.controller.refusals import Conflict


def test_a_later_field_is_refused_with_the_names_of_the_older_agents():
    world = World(1)
    older = [world.add_node(spec_version=1) for _ in range(2)]
    world.run(2)
    world.apply(plain=spec())
    with pytest.raises(Conflict, match="uses models, which the older agents on n2, n3") as refusal:
        world.apply(other=spec(), chat=spec(models=["m"]))
    assert refusal.value.field == "apps.chat.models"
    assert list(world.state.apps) == ["plain"]

    older[0].facts = older[0].facts.model_copy(update={"spec_version": 2})
    older[1].power_off()
    world.run(20)
    world.apply(chat=spec(models=["m"]))
    older[1].power_on()
    with pytest.raises(Conflict, match="agent on n3 is of an older release"):
        world.tick()


def test_an_older_agent_joins_only_once_no_running_revision_has_a_later_field():
    world = World(1)
    world.apply(chat=spec(models=["m"], served_model="s"))
    world.settle()
    world.apply(chat=spec(env={"START": "5"}))
    older = world.add_node(spec_version=1)
    with pytest.raises(Conflict, match="cannot read served_model, which app chat uses"):
        world.tick()
    older.power_off()
    world.settle()
    older.power_on()
    world.tick()
    assert older.name in world.state.nodes
    with pytest.raises(Conflict, match="older agents on n2"):
        world.command(commands.rollback, "chat")


def test_the_store_keeps_its_format_until_a_replica_stays_queued():
    world = ModelWorld(gpus(24))
    whole_gpu = spec(gpus=1, replicas={"min": 0, "max": 1})
    world.deploy(a=whole_gpu)
    assert world.state.cluster.format == 1
    world.deploy(b=whole_gpu)
    assert world.state.cluster.format == 2
