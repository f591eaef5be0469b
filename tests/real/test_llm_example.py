"""examples/llm, as it is shipped, under `towpath up`."""

import json
import math
import os
import shutil
import subprocess
import sys

import pytest
from openai import OpenAI

from tests.harness.calls import Calls
from tests.harness.examples import EXAMPLES, up
from tests.harness.llama import ANSWER, CHAT_MODEL, EMBEDDING_MODEL, LLAMA_SERVER, PROMPT
from tests.harness.waiting import PATIENCE_S


@pytest.fixture
def example(cluster, tmp_path):
    """A copy in which the tests' chat model stands in for both of its own, to save 1 GB."""
    models = tmp_path / ".tools/models"
    models.mkdir(parents=True)
    (models / EMBEDDING_MODEL.name).symlink_to(EMBEDDING_MODEL)
    for size in ("135M", "360M"):
        (models / f"SmolLM2-{size}-Instruct.gguf").symlink_to(CHAT_MODEL)
    cluster.env["PATH"] = f"{LLAMA_SERVER.parent}{os.pathsep}{cluster.env['PATH']}"
    return shutil.copytree(EXAMPLES / "llm", tmp_path / "examples/llm")


@pytest.mark.timeout(600)
def test_it_serves_three_models_and_streams_to_six_clients_through_a_rollout(cluster, example):
    with (
        up(cluster, example) as ip,
        OpenAI(base_url=f"http://{ip}:8000/v1", api_key="unused", max_retries=0) as client,
    ):
        assert {model.id for model in client.models.list()} == {
            "smollm2-135m",
            "smollm2-360m",
            "minilm",
        }
        chat = [sys.executable, example / "chat.py", PROMPT]
        chat += ["--model", "smollm2-360m", "--url", str(client.base_url)]
        answer = subprocess.check_output(chat, text=True, timeout=3 * PATIENCE_S)
        assert answer.startswith(ANSWER)
        vectors = client.embeddings.create(model="minilm", input=["a dog", "a puppy", "tax law"])
        dog, puppy, law = (each.embedding for each in vectors.data)
        assert math.dist(dog, puppy) < 1 < math.dist(dog, law)

        def stream(_):
            messages = [{"role": "system", "content": "Count."}, {"role": "user", "content": "1 2"}]
            chunks = client.chat.completions.create(
                model="smollm2-135m", messages=messages, max_tokens=3, temperature=0, stream=True
            )
            choices = [chunk.choices[0] for chunk in chunks]
            assert any(choice.delta.content for choice in choices)
            assert choices[-1].finish_reason

        def replicas():
            status = cluster.cli("status", "--json")
            return json.loads(status.stdout)["apps"]["small"]["replicas"].keys()

        before = replicas()
        with Calls(str(client.base_url), stream, workers=6) as load:
            cluster.cli("restart", "small", "--wait")
        load.assert_clean()
        assert len(replicas() - before) == 2
