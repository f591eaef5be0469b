"""Totals of usage stay exact through faults, and their storage stays bounded."""

import random
from collections import Counter

import pytest

from tests.controller.world import World, spec
from towpath.agent.gateway.delivery import Delivery
from towpath.controller import backup
from towpath.controller.loop import step
from towpath.controller.nodes import membership, shutdown
from towpath.controller.serving import usage
from towpath.controller.serving.gateway_reports import HistogramTotals, SharedLimits
from towpath.controller.state.formats import parse_records
from towpath.controller.workloads import commands
from towpath.wire.gateway import (
    DAY_S,
    GatewayReport,
    Histogram,
    LimitUse,
    UsageCounter,
    UsageRow,
)


def counter(requests):
    """Each request has 7 input tokens. `requests` is by key and model."""
    return UsageCounter(
        rows=[
            UsageRow(key=key, model=model, requests=count, input_tokens=7 * count)
            for (key, model), count in requests.items()
        ]
    )


def take(world, gateway):
    report = world.nodes["n1"].report(world.now).model_copy(update={"gateway": gateway})
    world.observe(world.intake.take_usage, "n1", report)


def compact(world):
    world.editor.agenda.add("usage")
    world.decide()


def report(world, name, requests):
    take(world, GatewayReport(counters={name: counter(requests)}))
    world.run(usage.STORE_EVERY_S)


def totals(world, since_s=None):
    """As the API asks for them."""
    rows = usage.totals(world.state.copy(), since_s).usage
    assert all(row.input_tokens == 7 * row.requests for row in rows)
    return {(row.key, row.model): row.requests for row in rows}


def leap(world, seconds):
    world.now += seconds
    world.run(2)


@pytest.mark.parametrize("seed", range(25))
def test_totals_are_exact_whatever_becomes_of_reports_and_controllers(seed, monkeypatch):
    monkeypatch.setattr("towpath.agent.gateway.delivery.MOST_ROWS", 3 if seed % 2 else 5000)
    world, chance, delivery = World(1), random.Random(seed), Delivery()
    truth, workers, ended, sent = Counter(), {"w0": Counter()}, set(), []

    def send(*, answered):
        whole = {
            name: counter(requests).model_copy(update={"ended": name in ended})
            for name, requests in workers.items()
        }
        counters = delivery.undelivered(whole)
        sent.append(GatewayReport(counters=counters))
        take(world, sent[-1])
        if any(each.ended for each in counters.values()):
            world.command(usage.store_reported)
        if not answered:
            delivery.failed()
            return
        delivery.delivered(counters, "c", world.state.cluster.term)
        for name, each in counters.items():
            if each.ended and not delivery.lacking(name, whole[name]):
                del workers[name]

    for number in range(1, 200):
        match chance.choice([*"cccssrr", "end", "late", "restart", "refuse", "read"]):
            case "c":
                names = chance.choice("ab"), chance.choice("mn")
                workers[list(workers)[-1]][names] += 1
                truth[names] += 1
            case "s":
                send(answered=chance.random() < 0.7)
            case "r":
                world.run(1)
            case "end":
                ended.add(list(workers)[-1])
                workers[f"w{number}"] = Counter()
            case "late" if sent:
                take(world, chance.choice(sent))
            case "restart":
                world.start_controller()
            case "refuse":
                world.editor.apply(usage.store_reported(world.state))
                compact(world)
                step.abandon(world.editor, world.feeds)
            case "read":
                assert Counter(totals(world)) <= truth
    for _ in range(20):
        send(answered=True)
    world.run(2 * usage.STORE_EVERY_S)
    assert not usage.UNSTORED.all(world.state)
    world.start_controller()
    assert totals(world) == truth


def test_a_counter_that_has_fallen_after_a_power_cut_takes_nothing_away():
    world = World(1)
    report(world, "w", {("a", "m"): 5})
    report(world, "w", {("a", "m"): 3})
    assert totals(world) == {("a", "m"): 5}


def test_since_counts_whole_hours_and_later_whole_days():
    world = World(1)
    leap(world, 1000 * DAY_S)
    for count, wait_s in ((1, 500 * DAY_S), (10, 10 * DAY_S), (100, 5 * 3600), (1000, 60)):
        report(world, f"w{count}", {("a", "m"): count})
        leap(world, wait_s)
    counted = [totals(world, s)["a", "m"] for s in (10, 6 * 3600, 30 * DAY_S, None)]
    assert counted == [1000, 1100, 1110, 1111]
    assert usage.totals(world.state, 10).since == world.now // 3600 * 3600
    periods = Counter(record.period for record in world.state.usage.values())
    assert periods == {"hour": 2, "day": 1, "earlier": 1}


def test_storage_is_bounded_and_the_grand_total_survives(monkeypatch):
    monkeypatch.setattr(usage, "MAX_RECORDS", 20)
    world = World(1)
    for number in range(60):
        report(world, f"w{number}", {(f"key{number}", "m"): 1, ("big", "m"): 100})
        assert len(world.state.usage) <= 20
        leap(world, 3 * DAY_S)
    found = totals(world)
    assert (sum(found.values()), found["big", "m"]) == (6060, 6000)
    assert found["*", "*"] >= 40
    assert len(world.state.counters) <= 2 * 32


def test_many_old_rows_are_merged_a_few_in_each_step(monkeypatch):
    monkeypatch.setattr(usage, "MOST_MERGED", 10)
    world = World(1)
    report(world, "w", {(f"key{number}", "m"): 1 for number in range(35)})
    world.now += 3 * DAY_S
    world.editor.agenda.add("usage")
    left = []
    for _ in range(5):
        world.tick()
        left.append(sum(record.period == "hour" for record in world.state.usage.values()))
        assert sum(totals(world).values()) == 35
    assert left == [25, 15, 5, 0, 0]


def test_a_counter_is_remembered_for_as_long_as_its_node_lists_it():
    world = World(1)
    for name in ("idle", "gone"):
        report(world, name, {("a", "m"): 1})
    world.now += 1000 * DAY_S
    world.start_controller()
    compact(world)
    assert len(world.state.counters) == 2

    listing = {"gateway": GatewayReport(counters={"idle": UsageCounter()})}
    world.deliver("n1", world.nodes["n1"].report(world.now).model_copy(update=listing))
    world.editor.apply([usage.COMPACT_AT.forget("")])
    compact(world)
    assert [record.counter for record in world.state.counters.values()] == ["idle"]


def test_a_backup_has_the_totals_and_restoring_it_does_not_lower_them():
    world = World(1)
    take(world, GatewayReport(counters={"w": counter({("a", "m"): 2})}))
    saved = backup.back_up(world.state).records
    report(world, "w", {("a", "m"): 5})
    records = backup.restored(world.state, parse_records(saved), force=True)
    world.store = {record.path: record.text() for record in records}
    world.start_controller()
    assert totals(world) == {("a", "m"): 5}

    world.store = saved
    world.start_controller()
    assert totals(world) == {("a", "m"): 2}
    report(world, "w", {("a", "m"): 6})
    assert totals(world) == {("a", "m"): 6}


def test_a_node_learns_what_the_others_have_used_of_a_limit():
    limits, now = SharedLimits(), 5 * DAY_S + 1000
    for _ in range(2):
        limits.take("n1", {"a": LimitUse(requests={now: 2, now - 500: 9}, tokens={5: 10, 4: 99})})
        limits.take("n2", {"a": LimitUse(requests={now: 1}), "b": LimitUse(tokens={5: 3})})
    assert limits.elsewhere("n2", now) == {"a": LimitUse(requests={now: 2}, tokens={5: 10})}
    assert limits.elsewhere("n3", now)["a"].requests == {now: 3}
    limits.take("n2", {})
    assert limits.elsewhere("n1", now) == {"b": LimitUse(tokens={5: 3})}


def test_a_spent_limit_outlives_its_machine_and_the_controller():
    world = World(1)
    spent = {"a": LimitUse(tokens={0: 50})}
    take(world, GatewayReport(limit_use=spent))
    world.run(usage.STORE_EVERY_S)

    world.start_controller()

    assert world.intake.limits.elsewhere("its successor", world.now) == spent
    leap(world, 2 * DAY_S)
    report(world, "w0", {("a", "m"): 1})
    assert not world.state.spent


@pytest.mark.parametrize(
    "farewell", [shutdown.shut_down, lambda state: membership.set_draining(state, "n1", True)]
)
def test_what_a_node_has_reported_is_stored_before_it_may_be_switched_off(farewell):
    world = World(1)
    world.settle()
    spent = {"a": LimitUse(tokens={0: 50})}
    take(world, GatewayReport(limit_use=spent, counters={"w0": counter({("a", "m"): 1})}))
    world.command(farewell)

    world.start_controller()

    assert world.intake.limits.elsewhere("its successor", world.now) == spent
    assert totals(world) == {("a", "m"): 1}


def test_the_first_token_histogram_neither_doubles_nor_falls():
    def times(*counts):
        found = Histogram(counts=list(counts), sum_s=sum(counts))
        return {"m": found}

    histograms = HistogramTotals()
    for counters in (
        {"w": times(1, 0)},
        {"w": times(2, 1)},
        {"w": times(2, 1)},
        {"v": times(1, 0)},
    ):
        histograms.take("n1", counters)
    assert histograms.by_model == {"m": Histogram(counts=[3, 1], sum_s=4)}


def test_an_agent_that_has_just_started_is_not_told_its_own_spending_as_anothers():
    limits, wall = SharedLimits(), 40 * DAY_S
    spent = LimitUse(tokens={40: 5}, cost={31: 7})
    limits.take("a", {"k": spent})
    limits.take("a", {})
    assert limits.elsewhere("a", wall) == {} and limits.elsewhere("b", wall) == {"k": spent}


def test_what_is_kept_for_departed_models_nodes_and_apps_is_freed():
    world, wall = World(1), 40 * DAY_S
    world.apply(a=spec(models=["m"]), gone=spec())
    older = world.state.copy()
    world.command(lambda state: commands.delete(state, "gone"))
    world.settle()
    older.cached(older.apps["gone"], "status", None, lambda: "first")
    times, histograms = Histogram(counts=[1], sum_s=1), world.intake.histograms["first_token"]
    histograms.take("n1", {"w": {"m": times, "gone": times}})
    world.intake.limits.take("gone", {"k": LimitUse(requests={wall: 1}, tokens={40: 5})})

    world.observe(world.intake.forget_departed)
    world.state.prune_cache()

    assert histograms.by_model == {"m": times}
    assert world.intake.limits.elsewhere("b", wall) == {"k": LimitUse(tokens={40: 5})}
    assert older.cached(older.apps["gone"], "status", None, lambda: "anew") == "anew"
