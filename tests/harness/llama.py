"""App specs that run the real llama-server, which scripts/install-llama installs.

The chat model follows no instructions: it continues the text of the last message. One replica
takes 0.3 GB of memory, and a core while it answers. Keep prompts short and `max_tokens` small.
"""

from pathlib import Path

TOOLS = Path(__file__).parents[2] / ".tools"
LLAMA_SERVER = TOOLS / "bin/llama-server"
CHAT_MODEL = TOOLS / "models/distilgpt2.gguf"
EMBEDDING_MODEL = TOOLS / "models/all-MiniLM-L6-v2.gguf"
# The chat model goes on from this prompt with this answer, by a wide margin at each token.
PROMPT, ANSWER = "January, February, March,", " April, May,"


def llama_command(model=CHAT_MODEL, *flags, parallel=2, context=1024) -> list[str]:
    """A server with one thread, `parallel` requests at a time, and `context` tokens for each."""
    assert LLAMA_SERVER.exists() and model.exists(), "Run scripts/install-llama first."
    return [
        *(str(LLAMA_SERVER), "--model", str(model), "--host", "$HOST", "--port", "$PORT"),
        *("--threads", "1", "--parallel", str(parallel), "--ctx-size", str(parallel * context)),
        *("--no-warmup", *flags),
    ]


def chat_app(version="1", **fields) -> dict:
    """Serves chat, completions, responses and messages. A new `version` is a new revision."""
    return {
        "command": llama_command(),
        "health": "/health",
        "min_healthy": "200ms",
        "env": {"VERSION": str(version)},
        **fields,
    }


def embedding_app(version="1", **fields) -> dict:
    """Serves embeddings of 384 dimensions."""
    command = llama_command(EMBEDDING_MODEL, "--embeddings", context=512)
    return chat_app(version, **{"command": command, **fields})
