"""A lost node does not stop the cluster, and what it runs counts when it returns."""

from tests.controller.world import World, spec
from towpath.controller.workloads import commands


def with_a_lost_node():
    world = World(0, http_port_range="30000-30001", port_quarantine=1)
    world.add_node(labels={"runs": "yes"})
    world.add_node()
    lost = world.add_node()
    world.apply(first=placed())
    world.settle()
    lost.power_off()
    world.run(20)
    return world, lost


def placed(version=1):
    return spec(version, node_labels={"runs": "yes"}, min_healthy=0)


def assert_no_port_leads_to_another_app(world, lost):
    listening = {
        f"{target['ip']}:{target['port']}": group["app_name"]
        for group in world.feeds.value("TARGET_GROUPS").values()
        for target in group["targets"].values()
    }
    assert lost.may_send_to()
    assert all(listening.get(address, app) == app for address, app in lost.may_send_to())


def test_an_app_rolls_out_again_and_again_on_its_own_ports():
    world, _ = with_a_lost_node()
    for version in range(2, 8):
        world.apply(first=placed(version))
        world.settle(60)


def test_new_apps_come_and_go_on_the_ports_that_the_lost_node_never_knew():
    world, lost = with_a_lost_node()
    for version in (2, 3):  # The port that it knows is used again, and must stay the first app's.
        world.apply(first=placed(version))
        world.settle(60)
    for number in range(6):
        world.command(commands.apply, {f"app{number}": placed()}, prune=True)
        world.start_controller()
        world.settle(60)
        assert_no_port_leads_to_another_app(world, lost)
    lost.power_on()
    world.run(10)
    assert not world.state.quarantined_ports


def test_replicas_of_a_node_that_returns_keep_their_memory_until_they_have_stopped():
    world = World(2)
    node = world.add_node(memory=10 * 2**30)
    world.apply(old=spec(memory="8GiB"))
    world.settle()
    node.reachable = False
    world.run(20)
    world.command(commands.apply, {"new": spec(memory="8GiB")}, prune=True)
    world.run(20)
    node.reachable = True
    for _ in range(40):
        world.tick()
        running = [p for p in node.processes.values() if (p.ends_at or 1e9) > world.now]
        assert len(running) <= 1
    assert world.app("new").state == "RUNNING"


def test_a_new_leader_loses_no_node_while_others_are_still_reconnecting():
    world = World(12)
    *slow, dead = list(world.nodes.values())[7:]
    for node in (*slow, dead):
        node.reachable = False
    world.start_controller()
    for node in slow:
        world.run(world.settings.node_timeout - 1)
        node.reachable = True
    world.run(world.settings.node_timeout - 1)
    assert not world.events("lose node")
    world.run(2)
    assert [event.node for event in world.events("lose node")] == [dead.name]
