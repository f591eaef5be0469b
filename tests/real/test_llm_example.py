"""examples/llm, as it is shipped, started by its own script."""

import json
import math
import shutil
import subprocess
import sys

import pytest
from openai import OpenAI

from tests.harness.examples import EXAMPLES, up
from tests.harness.llama import ANSWER, CHAT_MODEL, PROMPT, TOOLS
from tests.harness.traffic.calls import Calls
from tests.harness.waiting import PATIENCE_S


@pytest.fixture
def example(tmp_path):
    """The example in a new clone. The tests' chat model stands in for both of its own, which not
    every mirror has, and the tests' llama-server saves a download."""
    for part in ("examples", "scripts", "towpath"):
        shutil.copytree(EXAMPLES.parent / part, tmp_path / part)
    for part in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(EXAMPLES.parent / part, tmp_path)
    models = tmp_path / ".tools/models"
    models.mkdir(parents=True)
    for size in ("135M", "360M"):
        (models / f"SmolLM2-{size}-Instruct.gguf").symlink_to(CHAT_MODEL)
    (tmp_path / ".tools/llama").symlink_to(TOOLS / "llama")
    return tmp_path / "examples/llm"


@pytest.mark.timeout(900)
def test_it_serves_three_models_and_streams_to_six_clients_through_a_rollout(cluster, example):
    with (
        up(cluster, example, by_script=True) as ip,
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
