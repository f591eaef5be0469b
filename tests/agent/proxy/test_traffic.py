from collections import Counter

from tests.agent.samples import group
from towpath.agent.proxy import sampling
from towpath.agent.proxy.traffic import Traffic
from towpath.wire.proxy import GroupSample, Sample, Tally
from towpath.wire.report import AppTraffic, Counts

GROUPS = {"chat/http": group(a="n1"), "chat/grpc": group(protocol="grpc", a="n1")}


def served(target="a", *, running=0, requests=0, errors=0, refused=0, waiting=0):
    return GroupSample(
        targets={target: Tally(running, requests, errors)},
        waiting=waiting,
        requests=requests + refused,
        responses=Counter({"2xx": requests - errors, "5xx": errors + refused}),
    )


def test_an_app_is_the_sum_of_its_protocols_and_a_refusal_belongs_to_no_revision():
    traffic = Traffic()
    groups = {
        "chat/http": served(running=1, requests=5, errors=1, refused=2, waiting=3),
        "chat/grpc": served(running=2, requests=4),
    }
    traffic.add(Sample(groups), GROUPS)
    assert traffic.take() == {
        "chat": AppTraffic(
            running={"a": 3},
            waiting=3,
            total=Counts(requests=11, errors=3),
            revisions={1: Counts(requests=9, errors=1)},
        )
    }


def test_counts_are_reported_once_even_if_a_report_is_lost():
    traffic = Traffic()
    traffic.add(Sample({"chat/http": served(requests=5)}), GROUPS)
    lost = traffic.take()
    traffic.add(Sample({"chat/http": served(requests=2)}), GROUPS)
    traffic.give_back(lost)
    assert traffic.take()["chat"].revisions == {1: Counts(requests=7)}
    assert traffic.take() == {}
    assert traffic.totals["chat/http"].requests == 7


def test_a_draining_target_still_counts_for_its_revision():
    traffic = Traffic()
    traffic.retire({"old": GROUPS["chat/http"].targets["a"].model_copy(update={"revision": 7})})
    traffic.add(Sample({"chat/http": served("old", running=1)}), GROUPS)
    traffic.add(Sample({"chat/http": served("old", requests=1, errors=1)}), GROUPS)
    assert traffic.take()["chat"].revisions == {7: Counts(requests=1, errors=1)}


def test_sampling_is_quick_only_while_something_waits_on_it():
    def interval_s(sample, draining=False, since_removal_s=0):
        return sampling.sample_interval_s(
            sample, draining=draining, since_removal_s=since_removal_s, resting_s=2
        )

    assert interval_s(Sample()) == 2
    assert interval_s(Sample(arrived=1)) == sampling.BUSY_S
    assert interval_s(Sample(), draining=True) == sampling.DRAINING_S
    assert interval_s(Sample({"chat/http": served(waiting=1)})) == sampling.BUSY_S
    assert interval_s(Sample(busy={"10.0.0.1:30000"})) == sampling.QUICKEST_S
    assert interval_s(Sample(busy={"10.0.0.1:30000"}), since_removal_s=60) == sampling.BUSY_S
