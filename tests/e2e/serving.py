"""What the tests of model serving share: requests left in flight, and gRPC calls."""

import asyncio
import json
import secrets
from collections import Counter
from concurrent.futures import Future
from threading import Thread

import aiohttp
import grpc

from tests.harness import web
from tests.harness.waiting import PATIENCE_S


def later(function, *arguments, **options) -> Future:
    """Run it on a thread that cannot keep a failed test from ending."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments, **options))
        except Exception as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future


def results(futures) -> list:
    return [future.result(PATIENCE_S) for future in futures]


def statuses(futures) -> set[int]:
    return {reply.status for reply in results(futures)}


def send_through(nodes, count, path, **options) -> list[Future]:
    """`count` POSTs at once, through each of `nodes` in turn."""
    nodes = list(nodes)
    return [later(nodes[n % len(nodes)].post, path, **options) for n in range(count)]


async def flood(urls, count, path) -> Counter:
    """Answers by status and replica."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def post(url):
            async with session.post(url + path, data=b"{}") as response:
                await response.read()
                return response.status, response.headers.get("x-replica")

        return Counter(await asyncio.gather(*(post(urls[n % len(urls)]) for n in range(count))))


def unfinished(node, path) -> web.Connection:
    """A POST that has been sent, and whose client goes when the connection is closed."""
    connection = web.Connection(node.url)
    connection.raw.request("POST", path, b"{}", {"x-request-id": f"gone-{secrets.token_hex(4)}"})
    return connection


def running(replicas) -> list[int]:
    return [replica.stats()["running"] for replica in replicas]


def release(replicas) -> None:
    for replica in replicas:
        replica.set(holding=False)


def wait_waiting(cluster, app, count) -> None:
    cluster.wait(lambda: cluster.app(app)["waiting"] == count, f"{count} requests to wait")


def wait_idle(cluster, *names) -> None:
    def idle():
        apps = cluster.status()["apps"]
        return all(apps[name]["state"] == "IDLE" and not apps[name]["replicas"] for name in names)

    cluster.wait(idle, f"{', '.join(names)} to be idle")


def deploy_asleep(cluster, apps: dict, **once_asleep) -> None:
    """A new app starts once, to prove itself. These are back at zero, and will not soon idle."""
    hasty = {
        n: spec | {"replicas": spec["replicas"] | {"idle_after": 0}} for n, spec in apps.items()
    }
    cluster.apply(hasty)
    wait_idle(cluster, *apps)
    cluster.apply({name: spec | once_asleep for name, spec in apps.items()})
    (cluster.directory / "journal").unlink(missing_ok=True)


class Outsider:
    """A test server that no node runs, so that it outlives any of them."""

    def __init__(self, cluster):
        self.address = cluster.serve("outsider")

    def stats(self) -> dict:
        return web.request("GET", f"http://{self.address}/_stats").json

    def set(self, **values) -> None:
        assert web.request("POST", f"http://{self.address}/_set", json=values).status == 200


def channel(address) -> grpc.Channel:
    """With a connection of its own, no retries, and room for large messages."""
    options = {
        "grpc.enable_retries": 0,
        "grpc.enable_http_proxy": 0,
        "grpc.use_local_subchannel_pool": 1,
        "grpc.max_receive_message_length": -1,
    }
    return grpc.insecure_channel(address, list(options.items()))


def unary(channel, message=b"hi", *, method="Unary", **metadata):
    """A call in flight, with `.result()`, `.code()` and `.initial_metadata()`."""
    stub = channel.unary_unary(f"/test.Echo/{method}")
    return stub.future(message, metadata=list(metadata.items()), timeout=PATIENCE_S)


def told(call) -> dict:
    """What the replica said of itself, once the call has succeeded."""
    call.result()
    return dict(call.initial_metadata())


def ask_grpc(replica, method, **values) -> dict:
    """`Stats` or `Set`, on a replica that serves gRPC alone, past every proxy."""
    with channel(f"{replica.node.address}:{replica.port}") as direct:
        return json.loads(unary(direct, json.dumps(values).encode(), method=method).result())
