import os
import random
from datetime import UTC, datetime

import pytest

from towpath.agent.gateway.limit_use import LimitWatch
from towpath.gateway.counting.limit_files import CHANGED, FILE_BYTES, LimitFiles, file_name
from towpath.gateway.counting.limits import KeyUse, Share, admit, must_wait, spend
from towpath.gateway.errors import ApiError
from towpath.system.process import ProcessId
from towpath.wire.gateway import DAY_S, NANO, KeyGrant, KeyRing, LimitUse

NOON = 20_000 * DAY_S + DAY_S // 2


def wait_s(grant, here, now, elsewhere=None) -> int:
    """Zero if the request is admitted."""
    try:
        admit(grant, here, elsewhere, now)
    except ApiError as error:
        assert error.retry_after_s > 0
        return error.retry_after_s
    return 0


@pytest.mark.parametrize("seed", range(5))
def test_a_request_is_refused_exactly_while_the_last_minute_is_full(seed):
    chance, grant, here = random.Random(seed), KeyGrant(name="a", requests_per_minute=5), KeyUse()
    now, admitted = NOON, []
    for _ in range(500):
        now += chance.choice([0, 0, 1, 7, 30])
        recent = [moment for moment in admitted if moment > now - 60]

        wait = wait_s(grant, here, now)

        assert wait == (recent[0] + 60 - now if len(recent) == 5 else 0)
        admitted += [] if wait else [now]


def test_other_nodes_requests_count_until_they_are_a_minute_old():
    grant = KeyGrant(name="a", requests_per_minute=3)
    here, elsewhere = KeyUse(), LimitUse(requests={NOON - 50: 2, NOON - 20: 2})

    assert [wait_s(grant, here, now, elsewhere) for now in (NOON, NOON + 10, NOON + 10)] == [
        10,
        0,
        30,
    ]


def test_tokens_start_afresh_at_midnight():
    grant, here = KeyGrant(name="a", tokens_per_day=10), KeyUse()
    spend(here, 9, NOON)
    assert wait_s(grant, here, NOON) == 0

    spend(here, 1, NOON)

    assert wait_s(grant, here, NOON) == DAY_S // 2
    assert wait_s(grant, here, NOON + DAY_S // 2) == 0


def test_a_limit_holds_when_its_file_cannot_be_made(tmp_path):
    grant, limits = KeyGrant(name="a", requests_per_minute=1), LimitFiles(tmp_path / "missing")
    limits.update("a", lambda here: admit(grant, here, None, NOON))

    with pytest.raises(ApiError):
        limits.update("a", lambda here: admit(grant, here, None, NOON))


def test_what_is_under_way_on_other_nodes_counts_until_it_is_out_of_date():
    grant, elsewhere = KeyGrant(name="a", tokens_per_day=10), LimitUse(under_way={NOON + 10: 10})

    assert must_wait(grant, Share(1), KeyUse(), elsewhere, NOON)
    assert not must_wait(grant, Share(1), KeyUse(), elsewhere, NOON + 10)


def test_a_budget_lasts_until_the_next_utc_month():
    leap_day = int(datetime(2028, 2, 29, 12, tzinfo=UTC).timestamp())
    grant, here = KeyGrant(name="a", budget_per_month=2), KeyUse()
    spend(here, 0, leap_day - 28 * DAY_S, cost=NANO)
    admit(grant, here, None, leap_day)
    spend(here, 0, leap_day, cost=NANO)
    with pytest.raises(ApiError) as refusal:
        admit(grant, here, None, leap_day)
    assert refusal.value.retry_after_s == DAY_S // 2
    admit(grant, here, None, leap_day + DAY_S // 2)


def test_the_shares_of_many_workers_cost_no_count_and_those_of_dead_ones_no_room(tmp_path):
    limits, own = LimitFiles(tmp_path), ProcessId.of(os.getpid())
    dead = ProcessId(own.pid, own.start_ticks + 1, own.boot_id)
    limits.update("a", lambda use: spend(use, 7, NOON, 49))
    limits.update("a", lambda use: setattr(use, "running", [(dead, 1)] * 200))
    assert (tmp_path / file_name("a")).stat().st_size == FILE_BYTES
    for count in (200, 0):
        limits.update("a", lambda use, count=count: setattr(use, "running", [(own, 1)] * count))
        assert limits.update("a", lambda use: sum(use.cost.values())) == 49
        assert sum(limits.read(file_name("a"), NOON).cost.values()) == 49


def test_a_revoked_keys_file_goes_once_nothing_in_it_counts(tmp_path):
    limits = LimitFiles(tmp_path)
    limits.update("unused", lambda use: None)
    limits.update("tokens", lambda use: spend(use, 7, NOON))
    limits.update("cost", lambda use: spend(use, 0, NOON, 49))
    for days, kept in [(0, {"tokens", "cost"}), (1, {"cost"}), (31, set())]:
        limits.keep_only([], NOON + days * DAY_S)
        assert set(limits.names()) == set(map(file_name, kept))


def test_what_a_request_spends_after_its_key_was_revoked_is_still_reported(tmp_path):
    (tmp_path / CHANGED).mkdir()
    watch = LimitWatch(limits := LimitFiles(tmp_path))
    watch.take_keys(KeyRing(grants={"x": KeyGrant(name="a", tokens_per_day=1000)}), NOON)
    limits.update("a", lambda use: spend(use, 100, NOON))
    watch.take_keys(KeyRing(), NOON)
    limits.update("a", lambda use: spend(use, 500, NOON))
    watch.refresh(NOON)
    assert watch.by_key["a"].tokens == {NOON // DAY_S: 600}
