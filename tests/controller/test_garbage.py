import gc
import weakref

import pytest

from towpath.controller import garbage


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
def collector():
    with (collector := garbage.Collector()).keeping_pauses_short():
        yield collector
    gc.unfreeze()


@pytest.mark.parametrize(("slow_s", "is_frozen"), [(-1, True), (1000, False)])
def test_only_a_slow_collection_freezes_and_nothing_is_kept_for_ever(
    collector, monkeypatch, slow_s, is_frozen
):
    monkeypatch.setattr(garbage, "SLOW_S", slow_s)
    survivor = Cycle()
    alive = weakref.ref(survivor)
    gc.collect()
    del survivor
    gc.collect()
    assert (alive() is not None) == is_frozen
    collector.collect_frozen()
    assert alive() is None
