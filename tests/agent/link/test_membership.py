from towpath.agent.link.membership import Membership


def test_a_new_node_joins_the_first_cluster_and_no_other():
    membership = Membership()
    assert membership.admit("ours", 3) is None
    assert "--cluster theirs" in membership.admit("theirs", 9)
    assert membership == Membership("ours", 3)


def test_a_deposed_leader_is_refused():
    membership = Membership("ours", 3)
    assert membership.admit("ours", 5) is None
    assert "--cluster ours" in membership.admit("ours", 4)
    assert membership.admit("ours", 5) is None


def test_a_node_that_is_told_to_move_belongs_to_its_cluster_until_the_new_one_answers():
    membership = Membership("old", 7, moving_to="new")
    assert membership.claim == "new"
    assert membership.admit("old", 8)
    assert membership.cluster == "old"
    assert membership.admit("new", 1) is None
    assert membership == Membership("new", 1)


def test_naming_its_own_cluster_lets_a_lower_term_in_once():
    membership = Membership("ours", 7, moving_to="ours")
    assert membership.admit("ours", 2) is None
    assert membership.admit("ours", 1)
