"""Placement and ports, through whole steps of the controller."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.controller.world import World, spec
from towpath.controller.nodes import membership
from towpath.controller.workloads import commands

QUICK = settings(derandomize=True, max_examples=25, deadline=None)


def world_of(*facts, **cluster_settings):
    world = World(0, **cluster_settings)
    for each in facts:
        world.add_node(**each)
    world.run(2)
    return world


@QUICK
@given(
    zones=st.lists(st.sampled_from("xyz"), min_size=1, max_size=6),
    joined=st.integers(1, 6),
    counts=st.lists(st.integers(1, 12), min_size=1, max_size=2),
)
def test_replicas_end_up_even_over_zones_and_within_each_over_nodes(zones, joined, counts):
    world = world_of(*({"zone": zone} for zone in zones[:joined]))
    for count in counts:
        world.apply(a=spec(replicas=count))
        world.settle()
    for zone in zones[joined:]:
        world.add_node(zone=zone)
    for _ in range(6):
        world.tick()
        assert len(world.targets("a")) >= count
    world.settle()
    on_node = Counter(target["node"] for target in world.targets("a").values())
    by_zone = [
        [on_node[name] for name, node in world.nodes.items() if node.facts.zone == zone]
        for zone in set(zones)
    ]
    assert on_node.total() == count
    for spread in [*by_zone, list(map(sum, by_zone))]:
        assert max(spread) - min(spread) <= 1


@QUICK
@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 4), st.integers(0, 8)), max_size=12)
)
def test_a_replica_gets_the_lowest_port_that_is_neither_used_nor_resting(changes):
    world, used_until = World(1, http_port_range="30000-30005", port_quarantine=3), {}
    for app, count, ticks in changes:
        for turn in range(ticks + 1):
            before = set(world.state.replicas)
            world.tick() if turn else world.apply(**{app: spec(replicas=count)})
            ports = {name: each.ports["http"] for name, each in world.state.replicas.items()}
            taken = {
                *ports.values(),
                *(released.port for released in world.state.quarantined_ports.values()),
            }
            assert len(set(ports.values())) == len(ports)
            for name in ports.keys() - before:
                assert world.now >= used_until.get(ports[name], -3) + 3
                assert set(range(30000, ports[name])) <= taken
            used_until |= dict.fromkeys(ports.values(), world.now)
    world.run(15)
    assert not world.state.quarantined_ports


def test_a_silent_node_holds_ports_back_until_it_is_forgotten():
    world = world_of({"labels": {"run": "here"}}, {}, {}, http_port_range="30000-30000")
    world.apply(a=spec(node_labels={"run": "here"}))
    world.settle()
    world.nodes["n3"].power_off()
    world.command(commands.delete, "a")
    world.apply(b=spec(node_labels={"run": "here"}))
    world.run(60)
    assert world.app("b").blocked
    assert "1 held back until node n3 confirms or is forgotten" in world.app("b").message
    world.command(membership.forget, "n3")
    world.settle()
    assert [target["port"] for target in world.targets("b").values()] == [30000]


def test_fractions_share_a_gpu_and_leave_whole_ones_free():
    world = world_of({"gpus": ["0", "1", "2"]})
    world.apply(half=spec(gpus=0.5, replicas=2), pair=spec(gpus=2), late=spec(gpus=0.25))
    world.run(3)
    assert [each.gpus for each in world.app("half").replicas.values()] == [["0"], ["0"]]
    assert [each.gpus for each in world.app("pair").replicas.values()] == [["1", "2"]]
    assert world.app("late").state == "PENDING"
    assert "n1 is short of GPUs (needs 0.25, 0 of 3 free)" in world.app("late").message


def test_a_gpu_is_handed_on_only_after_its_last_process_has_exited():
    world = world_of({"gpus": ["0"]})
    world.apply(a=spec(gpus=1))
    world.settle()
    world.apply(a=spec(2, gpus=1))
    world.run(5)
    assert world.app("a").blocked
    assert "no room to surge" in world.app("a").message
    assert "max_unavailable" in world.app("a").message
    world.apply(a=spec(2, gpus=1, max_unavailable=1))
    for _ in range(30):
        world.tick()
        processes = world.nodes["n1"].processes.values()
        assert sum(each.report(world.now).phase != "stopped" for each in processes) <= 1
    assert (world.app("a").state, world.app("a").revision) == ("RUNNING", 2)


def test_what_does_not_fit_says_what_is_short():
    world = world_of({"cpus": 2, "memory": 2**30})
    world.apply(a=spec(cpus=1.5, replicas=2), b=spec(memory="2GiB"), c=spec(node_labels={"k": "v"}))
    world.run(2)
    assert "short of CPUs (needs 1.5, 0.5 free)" in world.app("a").message
    assert "short of memory (needs 2GiB, 1GiB free)" in world.app("b").message
    assert "no node has the labels k=v" in world.app("c").message


def readdress(node, address):
    node.facts = node.facts.model_copy(update={"address": address})


def test_a_replica_follows_its_node_to_a_new_address_with_no_room_to_surge():
    world = world_of({"gpus": ["0"]})
    world.apply(a=spec(gpus=1))
    world.settle()
    readdress(world.nodes["n1"], "10.0.9.9")
    world.run(10)
    assert [target["ip"] for target in world.targets("a").values()] == ["10.0.9.9"]


def test_a_node_that_takes_over_an_address_gets_no_port_that_a_proxy_knows_there():
    world = world_of({"labels": {"k": "a"}}, {})
    world.apply(a=spec(node_labels={"k": "a"}))
    world.settle()
    world.nodes["n2"].agent_runs = False
    readdress(world.nodes["n1"], "10.0.9.9")
    readdress(world.add_node(labels={"k": "b"}), "10.0.0.1")
    world.apply(b=spec(node_labels={"k": "b"}))
    world.run(4)
    assert ("10.0.0.1:30000", "a") in world.nodes["n2"].may_send_to()
    assert [target["port"] for target in world.targets("b").values()] == [30001]
