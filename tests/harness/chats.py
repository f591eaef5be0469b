"""Apps with `models` that run openai_replica.py, and clients of the one endpoint."""

import itertools
import json
import secrets
import sys
from contextlib import suppress

import psutil

from tests.harness import web
from tests.harness.apps import SERVERS, http_app
from tests.harness.traffic.load import Background
from tests.harness.waiting import wait_for

CHAT = "/v1/chat/completions"


def model_app(*models, version="1", **fields) -> dict:
    command = [sys.executable, "-I", "-S", str(SERVERS / "openai_replica.py")]
    return http_app(version, command=command, models=list(models), **fields)


def chat_body(model, **members) -> dict:
    """`model` comes last, as some official clients send it."""
    messages = [{"role": "user", "content": secrets.token_hex(4)}]
    return {"messages": messages, **members, "model": model}


def bearer(key) -> dict:
    return {"Authorization": f"Bearer {key}"} if key else {}


def chat(node, model, *, key=None, **members) -> web.Reply:
    return node.post(CHAT, json=chat_body(model, **members), headers=bearer(key))


def gateways(node) -> list[psutil.Process]:
    """The node's gateway workers, retiring ones too. It needs no controller."""
    found = []
    for process in node.processes():
        with suppress(psutil.Error):
            if "towpath.gateway" in process.cmdline():
                found.append(process)
    return found


class GatedStream:
    """A streamed chat that has had its first event, and gets the rest once `finish` lets it."""

    def __init__(self, node, model, *, key=None, **members):
        self._gate = node.cluster.directory / f"gate-{secrets.token_hex(4)}"
        self.connection = web.Connection(node.url)
        body = chat_body(model, stream=True, gate=str(self._gate), **members)
        self.connection.raw.request("POST", CHAT, json.dumps(body), bearer(key))
        self._response = self.connection.raw.getresponse()
        assert self._response.status == 200, self._response.read()
        assert b'"Hel"' in self._response.readline()

    def finish(self) -> None:
        """Asserts that the stream is whole."""
        self._gate.touch()
        with self.connection:
            rest = self._response.read()
        assert b'"lo"' in rest and rest.endswith(b"data: [DONE]\n\n"), rest


class ChatLoad(Background):
    """Plain and streamed chats through each node, on kept connections. Nothing is retried."""

    def __init__(self, nodes, model, path=CHAT, *, key=None):
        self._path, self._headers = path, bearer(key)
        kinds = itertools.product(nodes, (False, True))
        super().__init__(*(lambda kind=kind: self._work(model, *kind) for kind in kinds))
        self.answered: list[str] = []
        self.failures: list[str] = []

    def more(self, count=20) -> None:
        goal = len(self.answered) + count
        wait_for(lambda: len(self.answered) >= goal or self.failures, f"{count} more chats")

    def _work(self, model, node, stream) -> None:
        with web.Connection(node.url) as connection:
            while self._rest(0.02):
                try:
                    body = chat_body(model, stream=stream)
                    reply = connection.request("POST", self._path, json=body, headers=self._headers)
                    assert reply.status == 200, reply
                    self.answered.append(node.name)
                except (AssertionError, OSError) as error:
                    self.failures.append(f"{node.name}: {error!r}")


def await_models(cluster, *models, key=None):
    """Wait until every node's gateway has these models."""
    for node, model in itertools.product(cluster.nodes.values(), models):
        path = f"/v1/models/{model}"
        cluster.wait(lambda n=node, p=path: n.get(p, headers=bearer(key)).status == 200, model)


def logged(cluster, reply) -> dict:
    """The entry of the request log for this reply."""

    def find():
        requests = cluster.call("POST", "/v1/requests", {"limit": 1000})["requests"]
        return [each for each in requests if each["request_id"] == reply.headers["x-request-id"]]

    (entry,) = cluster.wait(find, "the request to be logged")
    return entry
