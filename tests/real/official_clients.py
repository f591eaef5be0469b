"""One short call of each API with the official clients, plain and streamed.

Each asserts that the answer is whole, and returns the usage that the server told the client.
"""

from typing import NamedTuple

from anthropic import Anthropic
from openai import OpenAI

from tests.harness.llama import ANSWER, PROMPT
from tests.harness.waiting import PATIENCE_S

CHAT = "distilbert/DistilGPT2:82m"
EMBEDDINGS = "minilm"
SYSTEM = "Be brief."
MESSAGES = [{"role": "user", "content": PROMPT}]
CHAT_REQUEST = {
    "model": CHAT,
    "messages": [{"role": "system", "content": SYSTEM}, *MESSAGES],
    "max_tokens": 10,
    "temperature": 0,
}
COMPLETION_REQUEST = {
    "model": CHAT,
    "prompt": PROMPT,
    "max_tokens": 4,
    "temperature": 0,
}
RESPONSE_REQUEST = {
    "model": CHAT,
    "instructions": SYSTEM,
    "input": PROMPT,
    "max_output_tokens": 10,
    "temperature": 0,
}
MESSAGE_REQUEST = {
    "model": CHAT,
    "system": SYSTEM,
    "messages": MESSAGES,
    "max_tokens": 10,
    "extra_body": {"temperature": 0},
}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


class Tokens(NamedTuple):
    input: int
    """Includes the cached ones."""
    output: int
    cached: int


class Clients:
    """Both clients, with one key and no retries."""

    def __init__(self, url, key):
        options = {"api_key": key, "max_retries": 0, "timeout": 3 * PATIENCE_S}
        self.openai = OpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = Anthropic(base_url=url, **options)

    def close(self):
        self.openai.close()
        self.anthropic.close()


def chat(clients):
    reply = clients.openai.chat.completions.create(**CHAT_REQUEST)
    assert ANSWER in reply.choices[0].message.content
    return _completion_tokens(reply.usage)


def chat_stream(clients):
    *chunks, last = clients.openai.chat.completions.create(**CHAT_REQUEST, **WITH_USAGE)
    assert ANSWER in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return _completion_tokens(last.usage)


def completion(clients):
    reply = clients.openai.completions.create(**COMPLETION_REQUEST)
    assert ANSWER in reply.choices[0].text
    return _completion_tokens(reply.usage)


def completion_stream(clients):
    chunks = list(clients.openai.completions.create(**COMPLETION_REQUEST, **WITH_USAGE))
    assert ANSWER in "".join(choice.text for chunk in chunks for choice in chunk.choices)
    return _completion_tokens(chunks[-1].usage)


def response(clients):
    reply = clients.openai.responses.create(**RESPONSE_REQUEST)
    assert ANSWER in reply.output_text
    return _response_tokens(reply.usage)


def response_stream(clients):
    *events, last = clients.openai.responses.create(**RESPONSE_REQUEST, stream=True)
    assert ANSWER in "".join(e.delta for e in events if e.type == "response.output_text.delta")
    return _response_tokens(last.response.usage)


def message(clients):
    reply = clients.anthropic.messages.create(**MESSAGE_REQUEST)
    assert ANSWER in reply.content[0].text
    return _message_tokens(reply.usage)


def message_stream(clients):
    with clients.anthropic.messages.stream(**MESSAGE_REQUEST) as stream:
        assert ANSWER in "".join(stream.text_stream)
        return _message_tokens(stream.get_final_message().usage)


def embedding(clients):
    reply = clients.openai.embeddings.create(model=EMBEDDINGS, input=[SYSTEM, PROMPT])
    assert [len(each.embedding) for each in reply.data] == [384, 384]
    return Tokens(reply.usage.prompt_tokens, 0, 0)


CALLS = [
    *(chat, chat_stream, completion, completion_stream),
    *(response, response_stream, message, message_stream, embedding),
]


def _completion_tokens(usage):
    cached = usage.prompt_tokens_details.cached_tokens
    return Tokens(usage.prompt_tokens, usage.completion_tokens, cached)


def _response_tokens(usage):
    return Tokens(usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens)


def _message_tokens(usage):
    cached = usage.cache_read_input_tokens
    return Tokens(usage.input_tokens + cached, usage.output_tokens, cached)
