import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from tests.agent.samples import group
from towpath.agent.link.membership import Membership
from towpath.agent.link.view import View
from towpath.agent.peers.health import Outage
from towpath.agent.proxy.routes import Routing, avoided
from towpath.longpoll.patch import apply

NODES = ["n1", "n2", "n3"]


def outage(replicas="", nodes=(), proxies=()):
    return Outage(frozenset(replicas), frozenset(nodes), frozenset(proxies))


def routing_of(*groups):
    routing = Routing({})
    routing.publish({f"{g.app_name}/{g.protocol}": g for g in groups})
    routing.refresh()
    return routing


@pytest.mark.parametrize(
    ("broken", "expected"),
    [
        (outage(), ""),
        (outage("az"), "a"),
        (outage("c", ["n1"]), "ac"),
        (outage("a", ["n2", "n3"]), "a"),
        (outage("abc"), ""),
        (outage("", NODES), ""),
    ],
)
def test_broken_targets_are_avoided_but_never_all(broken, expected):
    assert avoided(group(a="n1", b="n2", c="n3"), broken) == set(expected)


def test_an_outage_changes_only_the_routes_that_it_touches():
    routing = routing_of(group("one", a="n1", b="n2"), group("two", c="n1", d="n3"))
    routing.observe(outage(nodes=["n2"]))
    refresh = routing.refresh()
    assert (refresh.changed, refresh.address_removed) == ({"one/http"}, False)


def test_only_a_lost_address_calls_for_a_new_sample():
    routing = routing_of(group(a="n1"))
    routing.publish({"chat/http": group(a="n1", b="n2"), "new/http": group("new")})
    assert not routing.refresh().address_removed
    routing.publish({"chat/http": group(b="n2")})
    refresh = routing.refresh()
    assert (refresh.address_removed, list(refresh.departed)) == (True, ["a"])
    routing.publish({"chat/http": group(b="n3")})
    assert routing.refresh().address_removed


def test_both_protocols_of_an_app_move_to_the_same_home():
    routing = routing_of(*(group(protocol=p, homes=NODES, a="n1") for p in ("http", "grpc")))
    assert routing.learn_homes({"chat": 2, "stranger": 7}) == ["chat"]
    assert routing.refresh().address_removed
    assert {route.home for route in routing.routes.values()} == {"10.0.0.2:7402"}
    assert routing.homes.terms == {"chat": 2}


some_nodes = st.sets(st.sampled_from(NODES))
some_group = st.builds(
    lambda app, homes, placed: group(app, homes=homes, **placed),
    st.sampled_from(["one", "two"]),
    st.lists(st.sampled_from(NODES), unique=True),
    st.dictionaries(st.sampled_from("abcd"), st.sampled_from(NODES)),
)
some_step = st.one_of(
    some_group,
    st.sampled_from(["one/http", "two/http"]),
    st.builds(outage, st.sets(st.sampled_from("abcd")), some_nodes, some_nodes),
    st.dictionaries(st.sampled_from(["one", "two"]), st.integers(0, 5)),
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(some_step, max_size=12))
def test_routes_kept_step_by_step_equal_routes_computed_afresh(steps):
    routing = Routing({})
    for now, step in enumerate(steps):
        before = dict(routing.routes)
        match step:
            case str(key):
                routing.publish({key: None})
            case Outage():
                routing.observe(step)
                routing.move_silent_homes(now * 7)
            case dict(terms):
                routing.learn_homes(terms)
            case _:
                routing.publish({f"{step.app_name}/http": step})
        changed = routing.refresh().changed
        fresh = Routing(routing.homes.terms)
        fresh.publish(routing.groups)
        fresh.observe(routing.outage)
        fresh.refresh()
        assert routing.routes == fresh.routes
        keys = before.keys() | fresh.routes.keys()
        assert changed == {key for key in keys if before.get(key) != fresh.routes.get(key)}


def view_of(document):
    view = View(Membership(), Routing({}))
    view.take_groups(document, None, "c1")
    view.routing.refresh()
    return view


def test_a_patch_parses_only_the_targets_that_it_names():
    document = {"chat/http": group(a="n1", b="n2").document()}
    view = view_of(document)
    old = view.routing.groups["chat/http"].targets
    patch = {"chat/http": {"targets": {"b": {"port": 1}}}}
    view.take_groups(apply(document, patch), set(patch), "c2")
    new = view.routing.groups["chat/http"].targets
    assert new["a"] is old["a"]
    assert new["b"].port == 1


def test_a_snapshot_of_the_same_content_changes_no_route():
    view = view_of({"chat/http": group(a="n1").document()})
    view.take_groups({"chat/http": group(a="n1").document()}, None, "c2")
    assert (view.cursor, view.routing.stale) == ("c2", False)


def test_a_version_that_cannot_be_read_changes_nothing_and_is_made_up_for():
    first = {"chat/http": group(a="n1").document()}
    view = view_of(first)
    second = {"new/http": group("new").document(), "odd/http": {"protocol": "smoke"}}
    with pytest.raises(ValidationError):
        view.take_groups(second, {"chat/http", *second}, "c2")
    assert (view.cursor, list(view.routing.groups)) == ("c1", ["chat/http"])
    view.take_groups({"new/http": second["new/http"]}, {"odd/http"}, "c3")
    assert list(view.routing.groups) == ["new/http"]
