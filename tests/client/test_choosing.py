"""The pure part of a choice: what is offered to a policy, and what the default one takes."""

from collections import Counter

from towpath.client import Replica, less_loaded_of_two
from towpath.client.app_cache import AVOID_AFTER_FAILURE_S, AppCache
from towpath.client.policy import prefer_model


def replica(name, queue_length=0, models=()):
    return Replica(name, "127.0.0.1:1", queue_length=queue_length, model_ids=models)


class Copy:
    def __init__(self, **fields):
        self.now = 100.0
        self.cache = AppCache(lambda: self.now)
        self.publish(**fields)

    def publish(self, revisions=(1, 1), **fields):
        targets = {
            name: {"ip": "127.0.0.1", "port": 1, "revision": revision}
            for name, revision in zip("abcd", revisions, strict=False)
        }
        group = {"app_name": "x", "protocol": "http", "route_prefix": "/", "targets": targets}
        self.cache.take_groups({"x/http": group | fields})
        self.group = self.cache.group(None)

    def offered(self, draw=0, **options):
        replicas = self.cache.replicas(self.group, draw=draw, **options)
        return {replica.replica_id: replica.queue_length for replica in replicas}


def test_the_most_loaded_replica_is_never_taken_and_the_least_not_always():
    replicas = [replica("a", 0), replica("b", 1), replica("c", 2)]
    assert {less_loaded_of_two(replicas).replica_id for _ in range(200)} == {"a", "b"}
    assert less_loaded_of_two(replicas[2:]).replica_id == "c"


def test_a_replica_with_the_model_is_preferred_until_it_is_busy():
    others = [replica("b"), replica("c")]
    assert prefer_model([replica("a", 2, ["m"]), *others], "m", 3).replica_id == "a"
    assert prefer_model([replica("a", 3, ["m"]), *others], "m", 3).replica_id != "a"
    assert prefer_model([replica("a", 9, ["m"]), replica("b", 5)], "m", 3).replica_id == "b"


def test_unloaded_models_spread_and_stay_put_when_another_replica_goes():
    replicas = [replica(f"chat-{number:04x}") for number in range(5)]
    places = {f"org/m{n}": prefer_model(replicas, f"org/m{n}", 4) for n in range(500)}
    assert min(Counter(place.replica_id for place in places.values()).values()) > 50
    for model, place in places.items():
        assert place in (replicas[0], prefer_model(replicas[:0:-1], model, 4))


def test_own_selections_count_at_once_and_not_twice():
    copy = Copy()
    copy.cache.count_selection("a")
    assert copy.offered() == {"a": 1, "b": 0}
    copy.cache.take_load({"a": 3, "b": 1})
    assert copy.offered() == {"a": 3, "b": 1}
    copy.cache.uncount_selection("a")
    assert copy.offered() == {"a": 2, "b": 1}


def test_a_replica_that_failed_is_passed_over_for_a_while_unless_all_did():
    copy = Copy()
    copy.cache.uncount_selection("a", failed=True)
    assert set(copy.offered()) == {"b"}
    copy.now += AVOID_AFTER_FAILURE_S + 1
    assert set(copy.offered()) == {"a", "b"}
    copy.cache.uncount_selection("a", failed=True)
    copy.cache.uncount_selection("b", failed=True)
    assert set(copy.offered()) == {"a", "b"}


def test_a_canary_gets_its_share_and_no_overflow():
    copy = Copy(revisions=(1, 1, 2), canary={"revision": 2, "percent": 10})
    assert Counter("".join(copy.offered(draw)) for draw in range(100)) == {"ab": 90, "c": 10}
    assert copy.offered(50, skip={"a", "b"}) == {}
    copy.publish(revisions=(1, 1), canary={"revision": 2, "percent": 10})
    assert set(copy.offered(0)) == {"a", "b"}


def test_only_a_replica_that_appeared_after_the_first_copy_is_too_new():
    copy = Copy()
    copy.publish(revisions=(1, 1, 1))
    assert set(copy.offered(min_age_s=1)) == {"a", "b"}
    copy.now += 1
    assert set(copy.offered(min_age_s=1)) == {"a", "b", "c"}


def test_the_home_that_was_found_comes_first_until_the_controller_names_another():
    homes = [{"node": n, "ip": "127.0.0.1", "agent_port": 1, "peer_port": 2} for n in "pqr"]
    copy = Copy(homes=homes, home_term=1)
    copy.cache.found_home(copy.group, copy.group.homes[1])
    assert [home.node for home in copy.cache.homes(copy.group)] == ["q", "r", "p"]
    copy.publish(homes=homes[::-1], home_term=3)
    assert [home.node for home in copy.cache.homes(copy.group)] == ["r", "q", "p"]
