"""Request counts in reports, when reports or their receipts are lost."""

import random

from tests.controller.world import World, spec
from towpath.controller.nodes.load import TOTALS
from towpath.wire.report import AppTraffic, Counts


def serving_world():
    world = World(node_count=1)
    world.apply(chat=spec())
    world.run(4)
    return world, world.nodes["n1"]


def send(world, node, requests, acknowledged, **fields):
    counts = Counts(requests=requests, errors=requests)
    traffic = {"chat": AppTraffic(total=counts, revisions={1: counts})}
    update = {"traffic": traffic, "acknowledged": acknowledged, **fields}
    world.deliver(node.name, node.report(world.now).model_copy(update=update))


def test_each_request_counts_once_whichever_reports_and_receipts_are_lost():
    world, node = serving_world()
    rng = random.Random(1)
    served = unacknowledged = 0
    acknowledged = node.sequence
    for _ in range(200):
        new = rng.randrange(5)
        served, unacknowledged = served + new, unacknowledged + new
        fate = rng.choice(["report lost", "receipt lost", "delivered"])
        if fate == "report lost":
            node.sequence += 1
            continue
        send(world, node, unacknowledged, acknowledged)
        if fate == "delivered":
            acknowledged, unacknowledged = node.sequence, 0
        totals = TOTALS.of(world.state, "chat")
        assert totals.all == totals.revisions[1] == Counts(requests=served, errors=served)


def test_counts_of_a_restarted_agent_are_all_new():
    world, node = serving_world()
    send(world, node, 7, node.sequence)
    send(world, node, 5, 0, session="restarted")
    assert TOTALS.of(world.state, "chat").all.requests == 12
