"""How much of a device's used memory counts as other programs'."""

from tests.harness.gpus import GIB
from towpath.agent.gpus.accounting import RELEASE_S, Account


def foreign(account, used, *, now=100, measured=None, asleep=(), **declared):
    """All sizes are in GiB."""
    account.update(
        total=24 * GIB,
        offered=24 * GIB,
        used=int(used * GIB),
        measured={name: size * GIB for name, size in (measured or {}).items()},
        declared={name: size and size * GIB for name, size in declared.items()},
        awake=declared.keys() - asleep,
        now=now,
    )
    return account.use.foreign / GIB


def test_what_no_replica_uses_is_foreign_and_crumbs_are_ignored():
    account = Account()
    assert foreign(account, 0.01) == 0
    assert foreign(account, 13, a=8, measured={"a": 10}) == 3
    assert foreign(account, 11.001, a=8, measured={"a": 10}) == 1 + 1 / 16


def test_memory_of_a_replica_that_left_is_foreign_only_if_it_stays_in_use():
    account = Account()
    assert foreign(account, 12, a=10, measured={"a": 10}) == 2
    assert (foreign(account, 12, a=10), account.releasing) == (2, False)
    assert (foreign(account, 12, now=101), account.releasing) == (2, True)
    assert (foreign(account, 12, now=101 + RELEASE_S), account.releasing) == (12, False)
    assert foreign(account, 1, now=110) == 1


def test_without_figures_for_processes_only_what_exceeds_the_declared_sizes_is_new():
    account = Account()
    assert foreign(account, 2) == 2
    assert foreign(account, 9, a=10) == 2
    assert foreign(account, 15, a=10) == 5
    assert foreign(account, 23, a=10, whole=None) == 5
    assert foreign(account, 3, a=10, whole=None) == 3


def test_a_replica_in_a_container_is_not_foreign_beside_one_that_is_measured():
    assert foreign(Account(), 18, a=8, boxed=10, measured={"a": 8}) == 0


def test_a_sleeper_has_time_to_release_its_memory():
    account = Account()
    assert foreign(account, 10, a=10) == 0
    assert foreign(account, 10, a=1, asleep={"a"}) == 0
    assert foreign(account, 10, a=1, asleep={"a"}, now=100 + RELEASE_S) == 9
