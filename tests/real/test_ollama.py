"""The real Ollama, which refuses a Host or an Origin that it does not know."""

import subprocess

import pytest

from tests.harness import web
from tests.harness.cluster import Cluster
from tests.harness.llama import ANSWER, CHAT_MODEL, PROMPT, TOOLS
from tests.harness.waiting import PATIENCE_S

OLLAMA = TOOLS / "ollama/bin/ollama"
HOST, PAGE = "llm.example.com", "https://chat.example.com"
COMPLETION = {"model": "tiny", "prompt": PROMPT, "max_tokens": 4, "temperature": 0}


@pytest.fixture(scope="module")
def cluster(proxy):
    """The replica is on one of two nodes, and its model is made from the tests' own file."""
    assert OLLAMA.exists(), "Run scripts/install-ollama first."
    with Cluster() as cluster:
        cluster.start(nodes=2, agent={"proxy": proxy}, gateway_origins=[PAGE])
        env = {"HOME": str(cluster.directory), "OLLAMA_NO_CLOUD": "1"}
        app = {
            "command": f"OLLAMA_HOST=$HOST:$PORT {OLLAMA} serve",
            "env": env,
            "health": "/api/version",
            "min_healthy": "200ms",
            "models": ["tiny"],
            "hosts": [HOST],
            "route": "/ollama",
        }
        # With a limit, requests also pass from one proxy to the other.
        cluster.deploy("ollama", app | ({"max_ongoing_requests": 2} if proxy == "haproxy" else {}))
        (replica,) = cluster.replicas("ollama")
        modelfile = cluster.directory / "Modelfile"
        modelfile.write_text(f"FROM {CHAT_MODEL.resolve()}\nPARAMETER num_thread 1\n")
        subprocess.run(
            [OLLAMA, "create", "tiny", "--file", modelfile],
            env=env | {"OLLAMA_HOST": f"{replica.node.address}:{replica.port}"},
            check=True,
            timeout=PATIENCE_S,
        )
        yield cluster


@pytest.mark.parametrize("header", [{"Host": HOST}, {"Origin": PAGE}])
def test_ollama_itself_refuses_these_headers(cluster, header):
    (replica,) = cluster.replicas("ollama")
    url = f"http://{replica.node.address}:{replica.port}/api/version"

    assert web.request("GET", url).status == 200
    assert web.request("GET", url, headers=header).status == 403


def test_the_endpoint_serves_any_host_name_and_a_listed_page_and_counts_the_tokens(cluster):
    headers = {"Host": "node.example.com:8000", "Origin": PAGE}
    first, second = cluster.nodes.values()

    reply = first.post("/v1/completions", json=COMPLETION, headers=headers)
    stream = second.post("/v1/completions", json=COMPLETION | {"stream": True}, headers=headers)

    assert (reply.status, stream.status) == (200, 200)
    assert reply.headers.get_all("access-control-allow-origin") == [PAGE]
    assert reply.json["choices"][0]["text"].startswith(ANSWER)
    assert stream.text.endswith("data: [DONE]\n\n")

    def rows():
        usage = cluster.call("GET", "/v1/usage")["usage"]
        return [row for row in usage if row["requests"] == 2]

    (row,), told = cluster.wait(rows, "both requests to be counted"), reply.json["usage"]
    assert row["input_tokens"] == 2 * told["prompt_tokens"]
    assert row["output_tokens"] == 2 * told["completion_tokens"]


def test_its_own_route_serves_its_host_name_and_pages_of_the_same_site(cluster):
    def show(node, **headers):
        body = {"model": "tiny"}
        return node.post("/ollama/api/show", json=body, headers={"Host": HOST, **headers}).status

    for node in cluster.nodes.values():
        assert show(node) == 200
        assert show(node, Origin=f"https://{HOST}") == 200
        assert show(node, Origin="https://stranger.example.com") == 403
