import pytest

from towpath.agent.peers.health import CUT_AFTER_S, PeerHealth, ProbeResult, Verdict, may_move_homes

TIMEOUT_S = 2
WELL = ProbeResult(agent_answered=True, proxy_answered=True)
NOTHING = ProbeResult(proxy_answered=False)


def after(*probes, start=None):
    health = start or PeerHealth.trusted(0)
    for now, probe in probes:
        health = health.after(probe, now, TIMEOUT_S)
    return health


@pytest.mark.parametrize(
    ("probe", "verdict"),
    [
        (ProbeResult(proxy_answered=True), Verdict.ALIVE),
        (ProbeResult(proxy_answered=True, agent_accepted=True), Verdict.ALIVE),
        (ProbeResult(agent_answered=True, proxy_answered=False), Verdict.ALIVE),
        (ProbeResult(replica_accepted=True), Verdict.ALIVE),
        (
            ProbeResult(proxy_answered=False, agent_accepted=True, replica_accepted=True),
            Verdict.MUTE,
        ),
        (NOTHING, Verdict.GONE),
    ],
)
def test_verdicts_after_a_lasting_state(probe, verdict):
    assert after((1, probe), (2, probe), (3, probe)).verdict is verdict


def test_a_node_is_avoided_only_after_the_timeout():
    assert after((0.5, NOTHING), (1, NOTHING), (1.9, NOTHING)).verdict is Verdict.ALIVE
    assert after((0.5, NOTHING), (2, NOTHING)).verdict is Verdict.GONE


def test_an_agent_that_was_paused_does_not_blame_its_peers():
    assert after((600, NOTHING)).verdict is Verdict.ALIVE
    assert after((600, NOTHING), (600.5, WELL), (601, NOTHING)).verdict is Verdict.ALIVE


def test_one_answer_clears_a_node():
    health = after((1, NOTHING), (30, NOTHING), (31, WELL))
    assert (health.verdict, health.proxy.lasting) == (Verdict.ALIVE, False)


def test_one_probe_decides_on_a_node_from_saved_state():
    assert after((0.1, NOTHING), start=PeerHealth.doubted(0)).verdict is Verdict.GONE
    assert after((0.1, WELL), start=PeerHealth.doubted(0)).verdict is Verdict.ALIVE


def test_a_silent_proxy_on_a_living_node_costs_it_only_its_homes():
    probe = ProbeResult(agent_answered=True, proxy_answered=False)
    health = after((1, probe), (2, probe))
    assert (health.verdict, health.proxy.lasting) == (Verdict.ALIVE, True)


def test_requests_are_cut_on_a_node_long_gone_and_never_on_a_frozen_one():
    gone = after((1, NOTHING), (2, NOTHING))
    assert not gone.abandoned(CUT_AFTER_S - 1)
    assert gone.abandoned(CUT_AFTER_S)
    frozen = ProbeResult(agent_accepted=True)
    assert not after((1, frozen), (2, frozen)).abandoned(1000)


@pytest.mark.parametrize(
    ("peers", "unheard", "enough"),
    [(0, 0, True), (1, 1, True), (2, 1, True), (2, 2, False), (3, 2, True), (4, 3, False)],
)
def test_half_of_the_cluster_counts_the_node_itself(peers, unheard, enough):
    health = [after((1, NOTHING))] * unheard + [after((1, WELL))] * (peers - unheard)
    assert may_move_homes(health, 1, TIMEOUT_S) is enough


def test_a_node_whose_network_has_just_healed_deposes_no_home():
    gone = after((1, NOTHING), (2, NOTHING))
    back = after((10, WELL), start=gone)
    assert not may_move_homes([gone, back], 10.1, TIMEOUT_S)
    assert may_move_homes([gone, back], 10 + TIMEOUT_S, TIMEOUT_S)
