"""When an order that has failed is repeated, and what status says meanwhile."""

import random

import pytest

from tests.controller.world import World, spec
from towpath.controller.serving import certificates
from towpath.controller.state.records import CertificateRecord

CA, HOST = "https://ca.test", "shop.test"
FAILED = CertificateRecord(host=HOST, directory=CA, tries=3, error="refused")


def test_an_apply_repeats_a_failed_order_and_status_names_the_missing_port():
    world, app = World(1), spec(hosts=[HOST], https=True)
    world.apply(a=app)
    world.editor.apply([FAILED.but(tried_at=world.state.wall)])
    world.run(20)
    assert not certificates.hosts_to_order(world.state, CA)
    assert "--http-port 80" in world.app("a").warnings[-1]

    world.apply(a=app)

    assert certificates.hosts_to_order(world.state, CA) == [HOST]


@pytest.mark.parametrize("seed", range(20))
def test_no_applies_lead_to_over_five_failures_in_an_hour(seed):
    chance, times = random.Random(seed), [0.0]
    for tries in range(1, 12):
        record = FAILED.but(tries=tries, tried_at=times[-1], hurried=chance.random() < 0.8)
        times.append(certificates.next_order_at(record, CA))
    assert all(sixth - first >= 3600 for first, sixth in zip(times, times[5:], strict=False))
