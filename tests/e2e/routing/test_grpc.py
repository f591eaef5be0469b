"""gRPC through real proxies, with grpcio as the client."""

import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import pytest
from grpc import RpcError, StatusCode

from tests.e2e.serving import ask_grpc, channel, told, unary
from tests.harness.apps import grpc_app, http_app
from tests.harness.traffic.load import BALANCED, Background, Balancer
from tests.harness.waiting import PATIENCE_S, wait_for

LARGE = random.Random(0).randbytes(4 * 2**20)
NODES = 2


@pytest.fixture
def channels(shared):
    with ExitStack() as stack:
        yield [stack.enter_context(channel(node.grpc_address)) for node in shared.nodes.values()]


def stream(channel, kind, method, request, **metadata):
    stub = getattr(channel, kind)(f"/test.Echo/{method}")
    return stub(request, metadata=list(metadata.items()), timeout=PATIENCE_S)


class Calls(Background):
    """Unary calls and short streams in turn, on a kept channel to each node that `urls` gives."""

    def __init__(self, cluster, app, urls):
        super().__init__(self._work, self._work)
        self._addresses = {node.url: node.grpc_address for node in cluster.nodes.values()}
        self._app, self._urls = app, urls
        self.versions, self.failures = [], []

    def more(self, count=20):
        goal = len(self.versions) + count
        wait_for(lambda: len(self.versions) >= goal or self.failures, f"{count} more calls")

    def _work(self):
        with ExitStack() as stack:
            kept = {url: stack.enter_context(channel(at)) for url, at in self._addresses.items()}
            while self._rest(0.01):
                for url in self._addresses:
                    try:
                        if url in self._urls():
                            self._call(kept[url])
                    except (RpcError, AssertionError) as error:
                        self.failures.append(f"{url}: {error}")

    def _call(self, channel):
        self.versions.append(told(unary(channel, application=self._app))["version"])
        options = {"application": self._app, "count": "3", "interval": "0.02"}
        numbers = stream(channel, "unary_stream", "ServerStream", b"", **options)
        assert list(numbers) == [b"0", b"1", b"2"]


@pytest.mark.parametrize("limit", [None, 8])
def test_every_kind_of_call_passes_on_shared_connections(shared, channels, limit):
    shared.deploy("echo", grpc_app(max_ongoing_requests=limit))
    [replica] = shared.replicas("echo")
    assert 31500 <= replica.port <= 32500
    for each in channels:
        # Several of the largest at once can deadlock HAProxy 2.6; docs/reference/proxy.md says so.
        assert unary(each, LARGE).result() == LARGE
        calls = [unary(each, LARGE[: 2**20]) for _ in range(3)]
        assert all(call.result() == LARGE[: 2**20] for call in calls)
        numbers = stream(each, "unary_stream", "ServerStream", b"", count="3", interval="0")
        assert list(numbers) == [b"0", b"1", b"2"]
        size = stream(each, "stream_unary", "ClientStream", iter([LARGE, b"x"]))
        assert int(size) == len(LARGE) + 1
        echoes = stream(each, "stream_stream", "Bidi", iter([b"a", LARGE, b"b"]))
        assert list(echoes) == [b"a", LARGE, b"b"]
        assert len({told(unary(each))["peer"] for _ in range(100)}) < 20
        assert told(unary(each, **{"x-request-id": "kept"}))["got-x-request-id"] == "kept"


def test_calls_are_routed_by_application_and_a_replica_may_serve_both_protocols(shared, channels):
    assert unary(channels[0]).code() == StatusCode.NOT_FOUND
    both = grpc_app(protocols=["http", "grpc"])
    shared.apply({"alone": grpc_app(), "both": both, "plain": http_app()})
    for node, each in zip(shared.nodes.values(), channels, strict=True):
        assert told(unary(each, application="alone"))["app"] == "alone"
        assert told(unary(each, application="both"))["pid"] == node.get("/both").headers["x-pid"]
        assert node.get("/alone").status == 404
        for metadata in ({}, {"application": "absent"}, {"application": "plain"}):
            refused = unary(each, **metadata)
            assert refused.code() == StatusCode.NOT_FOUND
            assert "application" in refused.details()
    shared.delete("alone")
    shared.wait(lambda: unary(channels[0]).code() == StatusCode.OK, "the one app to be the default")


def test_the_health_service_decides_who_gets_calls(shared, channels):
    shared.deploy("echo", grpc_app(replicas=2, health="grpc:test.Echo"))
    sick, well = shared.replicas("echo")

    def answering():
        calls = [unary(each) for each in channels * 5]
        return {told(c)["replica"] if c.code() == StatusCode.OK else c.code() for c in calls}

    ask_grpc(sick, "Set", healthy=False)
    shared.wait(lambda: set(shared.targets("echo", "grpc")) == {well.id}, "it to be withdrawn")
    shared.wait(lambda: answering() == {well.id}, "the other to get every call")
    ask_grpc(well, "Set", healthy=False)
    shared.wait(lambda: answering() == {StatusCode.UNAVAILABLE}, "calls to be refused")
    ask_grpc(sick, "Set", healthy=True)
    shared.wait(lambda: answering() == {sick.id}, "the recovered replica to serve")


def test_a_call_past_the_limit_is_refused_on_every_node_and_blocks_no_other(shared, channels):
    shared.deploy("echo", grpc_app(max_ongoing_requests=2))
    [replica] = shared.replicas("echo")
    held = [unary(each, LARGE, hold="1") for each in channels]
    shared.wait(lambda: ask_grpc(replica, "Stats")["running"] == 2, "the replica to be full")
    assert {unary(each).code() for each in channels} == {StatusCode.RESOURCE_EXHAUSTED}
    ask_grpc(replica, "Set", holding=False)
    assert all(call.result() == LARGE for call in held)

    burst = [unary(each, LARGE[:200_000], delay="0.05") for each in channels * 8]
    # HAProxy 2.6 may reset a stream that it refuses before the whole message has come.
    refusals = {StatusCode.RESOURCE_EXHAUSTED, StatusCode.CANCELLED}
    assert {call.code() for call in burst} - refusals == {StatusCode.OK}
    assert ask_grpc(replica, "Stats")["peak"] == 2


def test_large_replies_and_errors_keep_their_status_on_the_way_from_a_home(shared, channels):
    shared.deploy("echo", grpc_app(max_ongoing_requests=100))
    generator = random.Random(0)
    for _ in range(20):
        sizes = [generator.randrange(100_000, 1_000_000) for _ in channels * 4]
        calls = [unary(each, LARGE[:size]) for each, size in zip(channels * 4, sizes, strict=True)]
        assert [len(call.result()) for call in calls] == sizes
    for each in channels:
        with pytest.raises(RpcError) as refused:
            stream(each, "unary_unary", "Missing", b"")
        assert refused.value.code() == StatusCode.UNIMPLEMENTED


def test_a_stream_has_no_gap_and_one_worker_through_fifty_changes(shared, channels):
    shared.deploy("echo", grpc_app())
    workers = [node.haproxy() for node in shared.nodes.values()]
    options = {"application": "echo", "interval": "0.02"}
    streams = [stream(each, "unary_stream", "ServerStream", b"", **options) for each in channels]
    nowhere = shared.new_address()
    for number in range(50):
        if number % 2:
            shared.put("echo", grpc_app(route=f"/echo{number}", drain_timeout=100 + number))
        else:
            targets = [f"{nowhere}:{1000 + number + n}" for n in range(3)]
            shared.put(f"other{number % 10}", {"targets": targets, "protocols": ["grpc"]})
        assert [next(each) for each in streams] == [b"%d" % number] * 2
    shared.settle("echo")
    for each in streams:
        assert list(itertools.islice(each, 30)) == [b"%d" % n for n in range(50, 80)]
        each.cancel()
    assert [node.haproxy() for node in shared.nodes.values()] == workers


def test_a_rollout_and_a_drain_fail_no_call(cluster):
    cluster.start(nodes=2, **BALANCED)
    cluster.deploy("echo", grpc_app("1", replicas=2))
    leaving = cluster.nodes["n2"]
    with Balancer(cluster.urls) as healthy, Calls(cluster, "echo", healthy) as calls:
        calls.more()
        cluster.deploy("echo", grpc_app("2", replicas=2))
        calls.more()
        cluster.call("POST", "/v1/nodes/n2/drain")
        cluster.wait(lambda: leaving.status()["state"] == "DRAINED", "n2 to drain")
        leaving.power_off()
        calls.more()
    assert not calls.failures
    assert (calls.versions[0], calls.versions[-1]) == ("1", "2")


@pytest.fixture
def silent_server(cluster):
    """The address of a gRPC server that takes calls, and sends not even their headers."""
    ended, address = threading.Event(), f"{cluster.new_address()}:9009"
    methods = {"Unary": grpc.unary_unary_rpc_method_handler(lambda *_: b"%d" % ended.wait())}
    handlers = [grpc.method_handlers_generic_handler("test.Echo", methods)]
    with ThreadPoolExecutor() as threads:
        server = grpc.server(threads, handlers)
        server.add_insecure_port(address)
        server.start()
        yield address
        ended.set()
        server.stop(None).wait()


@pytest.mark.extended
def test_a_silent_replica_gives_deadline_exceeded_and_a_dead_one_unavailable(
    cluster, silent_server
):
    cluster.start(request_timeout=2)
    targets = {"silent": silent_server, "dead": f"{cluster.new_address()}:9009"}
    for name in ("dead", "silent"):
        cluster.put(name, {"targets": [targets[name]], "protocols": ["grpc"]})
    cluster.settle("silent")
    with channel(cluster.node.grpc_address) as entry:
        assert unary(entry, application="dead").code() == StatusCode.UNAVAILABLE
        late = unary(entry, application="silent")
        assert late.code() == StatusCode.DEADLINE_EXCEEDED
        assert "request_timeout" in late.details()
