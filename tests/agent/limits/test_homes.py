from hypothesis import given, settings
from hypothesis import strategies as st

from tests.agent.samples import group
from towpath.agent.limits.homes import MOVE_COOLDOWN_S, Homes

NODES = ["n1", "n2", "n3"]
CHAT = group(homes=NODES, term=4, a="n1")


def test_an_app_without_a_limit_has_no_home():
    assert Homes({}).home(group(a="n1"), set()) is None


def test_a_home_that_returns_does_not_take_the_traffic_back():
    homes = Homes({})
    assert homes.move_if_silent(CHAT, {"n1"}, 0)
    assert homes.terms == {"chat": 5}
    assert homes.home(CHAT, set()).node == "n2"


def test_silent_successors_are_passed_over_but_not_all():
    assert Homes({}).home(CHAT, {"n1", "n2"}).node == "n3"
    homes = Homes({})
    assert not homes.move_if_silent(CHAT, set(NODES), 0)
    assert homes.home(CHAT, set(NODES)).node == "n1"


def test_a_node_that_only_stepped_around_the_home_falls_back_in_line():
    homes = Homes({})
    assert homes.home(CHAT, {"n1"}).node == "n2"
    assert homes.home(CHAT, set()).node == "n1"
    assert not homes.terms


def test_a_home_is_not_moved_twice_in_quick_succession_though_a_silent_one_is_not_used():
    homes = Homes({})
    homes.move_if_silent(CHAT, {"n1"}, 0)
    assert not homes.move_if_silent(CHAT, {"n2"}, MOVE_COOLDOWN_S - 1)
    assert homes.home(CHAT, {"n2"}).node == "n3"
    assert homes.move_if_silent(CHAT, {"n2"}, MOVE_COOLDOWN_S)


def test_a_term_is_kept_until_the_controller_has_caught_up():
    homes = Homes({"chat": 5})
    homes.published("chat", CHAT)
    assert homes.terms == {"chat": 5}
    moved = group(homes=["n2", "n3", "n1"], term=5, a="n1")
    homes.published("chat", moved)
    assert not homes.terms
    assert homes.home(moved, set()).node == "n2"


def test_the_term_of_a_deleted_app_is_not_passed_on_to_its_namesake():
    homes = Homes({"chat": 9})
    homes.published("chat", None)
    assert homes.home(CHAT, set()).node == "n1"


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(NODES), st.sets(st.sampled_from(NODES))), max_size=8))
def test_agents_agree_after_one_round_of_gossip_whatever_each_has_seen(sightings):
    agents = {name: Homes({}) for name in NODES}
    for step, (name, silent) in enumerate(sightings):
        agents[name].move_if_silent(CHAT, silent - {name}, step * MOVE_COOLDOWN_S)
    for listener in agents.values():
        for speaker in agents.values():
            listener.learn(CHAT, speaker.terms.get("chat", 0))
    assert len({homes.home(CHAT, set()).node for homes in agents.values()}) == 1
