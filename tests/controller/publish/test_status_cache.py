"""Status costs work only for the apps that have changed. The simulation checks that it is right."""

from tests.controller.world import World, spec
from towpath.controller.publish import status_cache
from towpath.controller.publish.status import status
from towpath.controller.workloads import commands


def test_only_an_app_that_has_changed_is_drawn_again(monkeypatch):
    world = World()
    world.apply(**{f"app{n}": spec() for n in range(20)})
    world.settle()
    drawn, draw = [], status_cache.app_status

    def counted(state, name, *others, **options):
        drawn.append(name)
        return draw(state, name, *others, **options)

    def drawn_for_a_document():
        drawn.clear()
        found = status(state := world.state.copy(), with_output=False)
        assert status_cache.status_document(state, found) == found.document()
        return drawn

    monkeypatch.setattr(status_cache, "app_status", counted)
    assert len(drawn_for_a_document()) == 20
    world.run(10)
    assert drawn_for_a_document() == []
    world.command(commands.scale, "app7", 2)
    assert drawn_for_a_document() == ["app7"]
    world.settle()
    assert drawn_for_a_document() == ["app7"]
