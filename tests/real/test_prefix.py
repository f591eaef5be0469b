"""`balance: prefix` before three real llama-server replicas."""

import pytest

from tests.harness.llama import chat_app
from tests.harness.traffic.conversations import computed_tokens


@pytest.mark.timeout(600)
def test_prefix_at_least_halves_the_prompt_tokens_that_are_computed(cluster):
    cluster.start(nodes=2)
    nodes, computed = list(cluster.nodes.values()), {}
    for name, fields in {"default": {}, "least_requests": {"balance": "least_requests"}}.items():
        cluster.deploy("chat", chat_app(models=["m"], replicas=3, **fields))
        cluster.wait(lambda: all(node.get("/v1/models/m").status == 200 for node in nodes))
        computed[name] = computed_tokens(
            nodes, "m", seed=name, chats=4, clients=1, opening_words=50
        )
    assert computed["default"] <= computed["least_requests"] / 2, computed
