"""A replica whose failed run leaves its port taken."""

from itertools import pairwise

from tests.controller.world import World, spec


def test_it_is_replaced_ever_more_slowly_and_status_has_its_failure():
    world = World(1)
    world.apply(chat=spec(env={"LEAVES_PORT": "1"}))
    world.run(140)
    starts = [event.time for event in world.events("start replica")]
    assert [later - earlier for earlier, later in pairwise(starts)][-4:] == [8, 16, 32, 64]
    assert "exited with code 1" in world.app("chat").message

    world.apply(chat=spec(2))
    world.run(10)
    assert world.app("chat").settled
