"""Which devices replicas share while there is room for all."""

import pytest

from tests.controller.model_world import GIB, ModelWorld, gpus, model
from tests.controller.world import spec
from towpath.wire.gpus import Gpu


def places(world, app):
    return sorted((each.node, *each.gpus) for each in world.app(app).replicas.values())


def test_different_apps_are_packed_so_that_a_whole_gpu_stays_free():
    world = ModelWorld(gpus(24), gpus(24))
    world.deploy(a=spec(gpus=0.25), b=spec(gpus=0.25), c=spec(gpu_memory="12GiB"))
    world.deploy(whole=spec(gpus=1))
    assert places(world, "a") == places(world, "b") == places(world, "c") != places(world, "whole")


def test_the_replicas_of_one_app_are_spread_all_the_same():
    world = ModelWorld(gpus(24), gpus(24))
    world.deploy(a=spec(gpu_memory="2GiB", replicas=2))
    assert places(world, "a") == [("n1", "0"), ("n2", "0")]


def test_a_model_takes_the_smallest_device_that_fits_and_its_size_on_each_of_several():
    world = ModelWorld(gpus(80, 24, 80, 16))
    world.deploy(small=spec(gpu_memory="20GiB"))
    world.deploy(large=spec(gpus=2, gpu_memory="60GiB"))
    assert places(world, "small") + places(world, "large") == [("n1", "1"), ("n1", "0", "2")]


def test_memory_that_other_programs_use_is_left_alone_until_they_free_it():
    world = ModelWorld(gpus(24))
    world.nodes["n1"].foreign = {"0": 8 * GIB}
    world.run(1)
    world.apply(a=spec(gpu_memory="20GiB"))
    assert "needs 20GiB, 16GiB free; other programs use some" in world.app("a").message
    world.nodes["n1"].foreign = {}
    world.settle(5)


@pytest.mark.parametrize("share", [1, 0.5])
@pytest.mark.parametrize("nodes", [[gpus(24, 24)], [gpus(24), gpus(24)]], ids=["device", "node"])
def test_an_app_without_a_size_avoids_what_another_program_fills_if_it_can(nodes, share):
    world = ModelWorld(*nodes)
    world.nodes["n1"].foreign = {"0": 20 * GIB}
    world.run(1)
    world.deploy(a=spec(gpus=share))
    assert places(world, "a") != [("n1", "0")]
    world.deploy(b=spec(gpus=1))
    assert places(world, "b") == [("n1", "0")]


def test_a_desktop_on_each_device_does_not_keep_fractions_from_being_packed():
    world = ModelWorld(gpus(24, 24))
    world.nodes["n1"].foreign = {"0": GIB, "1": GIB}
    world.run(1)
    world.deploy(a=spec(gpus=0.5), b=spec(gpus=0.5))
    assert places(world, "a") == places(world, "b")


def test_a_reservation_is_planned_anew_if_another_program_takes_its_room():
    world = ModelWorld(gpus(24, 24))
    world.deploy(a=model(), b=model(), c=model())
    world.use("a", "b")
    request = world.send("c")
    world.tick()
    world.nodes["n1"].foreign = {next(iter(world.state.replicas_of("c"))).gpus[0]: 10 * GIB}
    assert world.answer(request).replica
    assert world.evicted()[-2:] == ["a", "b"]


def test_gpu_memory_needs_a_device_of_known_size():
    world = ModelWorld({"gpus": ["0"]})
    world.apply(a=spec(gpu_memory="1GiB"))
    assert world.app("a").blocked and "--gpus 0=24GiB" in world.app("a").message


def test_unified_gpu_memory_counts_against_the_machines_memory():
    device = Gpu(memory=32 * GIB, unified=True)
    world = ModelWorld({"gpus": ["0"], "gpu_devices": {"0": device}, "memory": 32 * GIB})
    world.apply(a=spec(gpu_memory="20GiB"), b=spec(memory="20GiB"))
    assert "short of memory (needs 20GiB, 12GiB free)" in world.app("b").message
