"""The official clients, through a fallback from llama-server to a second Towpath behind TLS."""

from contextlib import closing

import agents
import pytest
import trustme
from openai import AsyncOpenAI

from tests.harness.chats import await_models, model_app
from tests.harness.cluster import Cluster
from tests.harness.llama import chat_app
from tests.real import official_clients as calls
from tests.real.official_clients import CHAT, Clients

CALLS = [
    *(calls.chat, calls.chat_stream, calls.response, calls.response_stream),
    *(calls.message, calls.message_stream),
]


@pytest.fixture
def provider(cluster, tmp_path):
    with Cluster(tmp_path / "provider") as provider:
        authority, pem = trustme.CA(), tmp_path / "site.pem"
        provider.start(nodes=0)
        address = provider.add_node().address
        authority.issue_cert(address).private_key_and_cert_chain_pem.write_to_path(pem)
        authority.cert_pem.write_to_path(tmp_path / "ca.pem")
        cluster.env["SSL_CERT_FILE"] = str(tmp_path / "ca.pem")
        provider.node.settings["tls_cert"] = [str(pem)]
        provider.node.restart()
        # No model that is small enough for a test can call a tool, so a stand-in does.
        provider.apply({"big": chat_app(models=["big"]), "tools": model_app("tools")})
        provider.key = provider.call("POST", "/v1/keys", {"name": "customer"})["secret"]
        await_models(provider, "big", "tools", key=provider.key)
        provider.https_url = f"https://{address}:8443/v1"
        yield provider


def usage(cluster, model):
    rows = [row for row in cluster.call("GET", "/v1/usage")["usage"] if row["model"] == model]
    return [(row["requests"], row["input_tokens"], row["output_tokens"]) for row in rows]


@pytest.mark.extended
async def test_every_client_goes_on_when_the_local_model_is_gone(cluster, provider):
    cluster.start()
    cluster.cli("secret", "set", "KEY", input=provider.key)
    far = {"url": provider.https_url, "secret": "KEY"}
    local = chat_app(models=[CHAT], fallback=["big"])
    cluster.apply({"local": local, "far": {"provider": far, "models": ["big", "tools"]}})
    key = cluster.call("POST", "/v1/keys", {"name": "team"})["secret"]
    await_models(cluster, CHAT, "big", key=key)

    with closing(Clients(cluster.node.url, key)) as clients:
        calls.chat(clients)
        cluster.deploy("local", local | {"replicas": 0})
        told = [call(clients) for call in CALLS]
    expected = [(len(CALLS), sum(each.input for each in told), sum(each.output for each in told))]
    cluster.wait(lambda: usage(cluster, "big") == usage(provider, "big") == expected, "the usage")
    assert usage(cluster, CHAT)[0][0] == 1

    @agents.function_tool
    def depth() -> str:
        """The depth of the canal."""
        return "1.2 m"

    cluster.deploy("local", local | {"replicas": 0, "fallback": ["tools"]})
    agents.set_tracing_disabled(True)  # Traces would go to OpenAI.
    async with AsyncOpenAI(base_url=f"{cluster.node.url}/v1", api_key=key, max_retries=0) as client:
        agent = agents.Agent(
            "pilot", tools=[depth], model=agents.OpenAIResponsesModel(CHAT, client)
        )
        for by_id in (False, True):
            result = await agents.Runner.run(agent, "How deep?", auto_previous_response_id=by_id)
            assert result.final_output == "1.2 m"
