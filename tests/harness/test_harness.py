"""A harness that missed failures would let every other test pass."""

import json
import secrets
import zlib

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.harness import web
from tests.harness.apps import GRPC_REPLICA, REPLICA
from tests.harness.servers.relay import Relay
from tests.harness.traffic.load import Load
from tests.harness.traffic.streams import EventStream, WebSocket
from tests.harness.waiting import wait_for


def serve(cluster, host=None):
    ip = host.address if host else cluster.new_address()
    command = host.command(*REPLICA) if host else REPLICA
    server = cluster.spawn(ip, *command, env={"HOST": ip, "PORT": "8080", "TOWPATH_REPLICA": "r1"})
    wait_for(lambda: web.accepts(ip, 8080))
    return server, f"http://{ip}:8080"


def test_load_and_streams_notice_a_server_that_dies(cluster):
    server, url = serve(cluster)
    with (
        Load(url, connections=["keep-alive"]) as load,
        EventStream(url, "/") as events,
        WebSocket(url, "/") as socket,
        EventStream(url, "/", length=2) as short,
    ):
        wait_for(lambda: short.completed > 1)
        for checker in (load, events, socket, short):
            checker.assert_clean()
        assert events.replica == socket.replica == "r1"
        server.stop()
    assert {outcome.method for outcome in load.failures} == {"GET", "POST"}
    assert events.failures and socket.failures and short.failures
    answered = {o.id for o in load.outcomes if o.method == "POST" and not o.error}
    assert answered <= {entry["id"] for entry in cluster.journal("post")}


def test_a_get_on_a_connection_that_was_closed_is_not_sent_again(cluster):
    server, url = serve(cluster)
    with web.Connection(url) as connection:
        body = secrets.token_bytes(300_000)
        told = connection.request("PUT", "/", body=iter([body[:7], body[7:]])).json
        assert told["body_crc"] == zlib.crc32(body)
        server.kill()
        server.spawn()
        wait_for(lambda: web.request("GET", url))
        with pytest.raises(OSError):
            connection.request("GET", "/")


def test_closing_ends_processes_that_detached(cluster):
    cluster.spawn("parent", "sh", "-c", "setsid sleep 600 & setsid sleep 600 &").exit_code()
    wait_for(lambda: len(cluster.leftovers()) == 2)
    cluster.close()
    assert cluster.leftovers() == []


def test_relay_leaves_swallowed_connections_silent(cluster):
    _, url = serve(cluster)
    with Relay(url) as relay, web.Connection(relay.url) as connection:
        assert connection.request("GET", "/").status == 200
        relay.swallow()
        relay.restore()
        connection.raw.sock.settimeout(0.3)
        with pytest.raises(TimeoutError):
            connection.request("GET", "/")
        assert web.request("GET", relay.url).status == 200


def test_grpc_replica_serves_every_kind_of_call(cluster):
    ip = cluster.new_address()
    cluster.spawn("grpc", *GRPC_REPLICA, env={"HOST": ip, "GRPC_PORT": "9000"})
    wait_for(lambda: web.accepts(ip, 9000))
    with grpc.insecure_channel(f"{ip}:9000") as channel:
        assert channel.unary_unary("/test.Echo/Unary")(b"a") == b"a"
        numbers = channel.unary_stream("/test.Echo/ServerStream")(b"", metadata=[("count", "2")])
        assert list(numbers) == [b"0", b"1"]
        assert channel.stream_unary("/test.Echo/ClientStream")(iter([b"a", b"bc"])) == b"3"
        assert list(channel.stream_stream("/test.Echo/Bidi")(iter([b"a", b"b"]))) == [b"a", b"b"]
        channel.unary_unary("/test.Echo/Set")(json.dumps({"healthy": False}).encode())
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert answer.status == answer.NOT_SERVING


def test_partitions_cut_only_the_paths_that_they_name(network, cluster):
    a, b = network.add_host("a"), network.add_host("b")
    urls = {host: serve(cluster, host)[1] for host in (a, b)}

    def reaches(source, destination, timeout_s=10):
        with source.inside():
            try:
                return web.request("GET", urls[destination], timeout_s=timeout_s).status == 200
            except TimeoutError:
                return False

    network.block(a, b)
    assert not reaches(a, b, 0.3) and reaches(b, a)
    network.isolate(a)
    assert not reaches(b, a, 0.3) and reaches(network.hub, a)
    network.heal()
    assert reaches(a, b) and reaches(b, a)
