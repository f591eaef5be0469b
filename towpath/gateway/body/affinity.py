"""The affinity key of `balance: prefix`: a hash of how a conversation opens.

The opening runs up to and including the first user message. Later turns repeat it, so they get the
same key, while conversations that share only a system prompt get different keys.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

SAMPLE_BYTES = 2048
"""Of a long text, only its length and this much of each end are hashed."""
PROMPT_BYTES = 1024
"""A bare prompt has no turns to go by, so this much of it counts as its opening."""

_ABSENT = Raw()
_USER = Raw(b'"user"')
# Claude Code begins its system prompt with a line that has a new random value in each request.
_BILLING_LINE = re.compile(rb'"x-anthropic-billing-header:[^"\\]*')
T = TypeVar("T")


class _Start(Struct, Generic[T], array_like=True):
    """The first items of an array. The rest is skipped, however long it is."""

    first: T | None = None
    second: T | None = None
    third: T | None = None
    fourth: T | None = None
    fifth: T | None = None
    sixth: T | None = None

    def items(self) -> Iterator[T]:
        return filter(None, msgspec.structs.astuple(self))


class _Message(Struct):
    role: Raw = _ABSENT
    content: Raw = _ABSENT


class _Part(Struct):
    """Other members are left out, because clients move `cache_control` from turn to turn."""

    text: Raw = _ABSENT
    image_url: Raw = _ABSENT
    source: Raw = _ABSENT


_messages_decoder = msgspec.json.Decoder(_Start[_Message])
_parts_decoder = msgspec.json.Decoder(_Start[_Part])


def affinity_key(members: Mapping[str, Raw], path: bytes) -> bytes | None:
    try:
        texts = _opening(members, path)
    except (ValueError, RecursionError):
        return None  # The server decides whether a body of another shape is an error.
    if not texts:
        return None
    digest = hashlib.sha1(usedforsecurity=False)
    for text in texts:
        if line := _BILLING_LINE.match(text):
            text = text[line.end() :]
        digest.update(b"%d:" % len(text))
        digest.update(text[:SAMPLE_BYTES])
        digest.update(text[SAMPLE_BYTES:][-SAMPLE_BYTES:])
    return digest.hexdigest()[:16].encode()


def _opening(members: Mapping[str, Raw], path: bytes) -> list[memoryview]:
    # `input` is a conversation only in the Responses API. Embeddings gain nothing from a cache.
    turns = members.get("input" if b"/responses" in path else "messages")
    if turns is None:
        prompt = members.get("prompt") if path.endswith(b"/completions") else None
        return [memoryview(prompt)[:PROMPT_BYTES]] if prompt else []
    texts = _texts(members.get("system") or members.get("instructions") or _ABSENT)
    if not _is_array(turns):
        return [*texts, memoryview(turns)]
    for message in _messages_decoder.decode(turns).items():
        texts += _texts(message.content)
        if message.role == _USER:
            break
    return texts


def _texts(content: Raw) -> list[memoryview]:
    """A string gives the same result as an array whose one part has that string as its text."""
    if not _is_array(content):
        return [memoryview(content)] if content else []
    parts = _parts_decoder.decode(content).items()
    return [memoryview(part.text or part.image_url or part.source) for part in parts]


def _is_array(value: Raw) -> bool:
    return bytes(memoryview(value)[:1]) == b"["
