"""The rollout plan, run to its end on generated apps whose replicas start in any order."""

import itertools
from dataclasses import replace
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from towpath.controller.rollouts.plan import Goal, Member, plan, share_of


def ready(name, revision=1, **fields):
    return Member(name, revision, ready=True, proven=True, **fields)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    count=st.integers(1, 12),
    surge=st.integers(0, 4),
    unavailable=st.integers(0, 4),
    canary=st.integers(0, 12),
    change_of_mind=st.integers(0, 30),
    seed=st.integers(),
)
def test_a_rollout_keeps_its_floor_and_its_cap_and_ends(
    count, surge, unavailable, canary, change_of_mind, seed
):
    random = Random(seed)
    unavailable = unavailable if surge else max(unavailable, 1)
    members = [ready(f"old{index}") for index in range(count)]
    names, leaving = (f"new{index}" for index in itertools.count()), 0
    for turn in range(400):
        revision, canary = 2 if turn < change_of_mind else 3, min(canary, count)
        held = {revision: canary, 1: max(count - canary, 1)}
        wanted = held if canary and turn < 60 else {revision: count}
        result = plan(Goal(count, wanted, surge, unavailable, stable=1), members, leaving)
        members = [member for member in members if member not in result.retire]
        members += [Member(next(names), number, False, False) for number in result.start]
        leaving += len(result.retire)

        assert sum(member.ready for member in members) >= count - unavailable
        cap = max(count + surge, count + bool(canary))
        assert len(members) <= cap
        if result.start and len(members) > sum(wanted.values()):
            assert len(members) + leaving <= cap

        starting = [index for index, member in enumerate(members) if not member.proven]
        if starting:
            index = random.choice(starting)
            members[index] = replace(members[index], ready=True, proven=members[index].ready)
        if not starting or random.random() < 0.5:
            leaving = max(leaving - 1, 0)
        if turn > 60 and not (starting or leaving or result.start or result.outgoing):
            break
    assert [(member.revision, member.proven) for member in members] == [(3, True)] * count


def test_a_move_adds_before_it_removes_even_where_a_rollout_would_not():
    members = [ready("a", misplaced=True), ready("b")]
    result = plan(Goal(2, {1: 2}, surge=0, unavailable=1), members)
    assert (result.start, result.retire) == ([1], [])


def test_a_move_during_a_canary_leaves_neither_revision_without_a_replica():
    members = [ready("a", misplaced=True), ready("b", revision=2)]
    result = plan(Goal(1, {2: 1, 1: 1}, surge=1, unavailable=0, stable=1), members)
    assert (result.start, result.retire) == ([1], [])


def test_replicas_of_a_lost_node_are_all_replaced_at_once():
    members = [ready(name, lost=True) for name in "abc"] + [ready("d")]
    assert plan(Goal(4, {1: 4}, surge=1, unavailable=0), members).start == [1, 1, 1]


def test_scaling_down_takes_an_idle_replica_and_otherwise_keeps_the_spread():
    goal = Goal(2, {1: 2}, surge=1, unavailable=0)
    busy = [ready("a", node="x", running=1), ready("b", node="x", running=1), ready("c", node="y")]
    assert [member.id for member in plan(goal, busy).retire] == ["c"]
    idle = [replace(member, running=0) for member in busy]
    assert [member.node for member in plan(goal, idle).retire] == ["x"]


def test_shares_round_toward_safety():
    assert share_of("25%", 1, round_up=True) == 1
    assert share_of("25%", 7, round_up=False) == 1
    assert share_of(3, 100, round_up=True) == 3
