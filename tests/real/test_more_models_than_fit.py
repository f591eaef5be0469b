"""Three real llama-server models on a node that has memory for two, behind the one endpoint."""

from contextlib import closing, suppress

import psutil
import pytest

from tests.e2e.serving import later, results
from tests.harness.llama import CHAT_MODEL, PROMPT, chat_app, llama_command
from tests.harness.traffic.load import Background
from tests.real.official_clients import Clients

MODELS = ("a", "b", "c")


class ServerCount(Background):
    """Records which sets of llama-server processes the node has had at once."""

    def __init__(self, node):
        super().__init__(self._watch)
        self.node, self.seen = node, set()

    @property
    def starts(self):
        return len(frozenset().union(*self.seen.copy()))

    def _watch(self):
        while self._rest(0.05):
            found = []
            for process in self.node.processes():
                with suppress(psutil.Error):
                    if "--alias" in process.cmdline():
                        found.append(process)
            # A listing takes time. Only those still alive at its end have run at the same moment.
            with suppress(psutil.Error):
                self.seen.add(frozenset(p.pid for p in found if p.status() != "zombie"))


def ask(clients, model):
    """One streamed completion, which must be whole and come from that model's own server."""
    request = {"model": model, "prompt": PROMPT, "max_tokens": 1, "temperature": 0}
    chunks = list(clients.openai.completions.create(**request, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " April"
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].model) == ("length", model)


@pytest.mark.filterwarnings("ignore:deprecated")  # The client calls plain completions that.
def test_three_models_share_memory_for_two_and_no_request_fails(cluster):
    node = cluster.start(agent={"memory": "1GiB"}).node
    on_demand = {"memory": "500MiB", "replicas": {"min": 0, "max": 1}, "min_uptime": "1s"}
    apps = {
        name: chat_app(
            command=llama_command(CHAT_MODEL, "--alias", name), models=[name], **on_demand
        )
        for name in MODELS
    }

    def loaded():
        return {name for name in MODELS if cluster.replicas(name)}

    with ServerCount(node) as servers, closing(Clients(node.url, "none")) as clients:
        cluster.apply(apps)
        for model in MODELS:
            ask(clients, model)
            assert model in loaded()

        # Clients keep all three busy, so a model is served only if another one gives way.
        served = dict.fromkeys(MODELS, 0)
        starts_before = servers.starts

        def keep_busy(model):
            while min(served.values()) < 1 or servers.starts < starts_before + 2:
                ask(clients, model)
                served[model] += 1

        results([later(keep_busy, model) for model in MODELS])

    assert max(map(len, servers.seen)) == 2
    assert any(event["action"].startswith("evict") for event in cluster.events())
