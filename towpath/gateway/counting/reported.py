"""Reads the usage in replies of the Chat Completions, Responses and Messages APIs."""

import re
from contextlib import suppress
from typing import Any, NamedTuple, TypeGuard

import msgspec
from msgspec import Raw, Struct

from towpath.gateway.lenient_json import decode_leniently
from towpath.gateway.spool import Buffer
from towpath.spec.app import Price
from towpath.wire.gateway import NANO

MAX_COUNT = 2**40

_OBJECT = re.compile(rb"\{")
_NO_CHOICES = re.compile(rb"\[\s*\]|null|")

Counts = dict[str, int]
"""The numbers in a `usage` object, by name. Those of its nested details are among them."""


class Tokens(NamedTuple):
    input: int
    """Includes the cached ones."""
    output: int
    cached: int = 0
    estimated: bool = False

    def cost(self, price: Price | None) -> int:
        """In `NANO`."""
        if price is None:
            return 0
        cached = 0 if price.cached is None else min(self.cached, self.input)
        millionths = (self.input - cached) * price.input + self.output * price.output
        return round((millionths + cached * (price.cached or 0)) * (NANO // 10**6))


class Choice(Struct):
    finish_reason: Any = None
    text: Raw = Raw()
    message: Raw = Raw()


class Document(Struct):
    """A plain reply, or one event. Servers use these names for other things too."""

    usage: Any = None
    response: Raw = Raw()
    message: Raw = Raw()
    choices: Raw = Raw()
    timings: Any = None
    """Only llama-server has these."""

    @property
    def has_only_usage(self) -> bool:
        return self.usage is not None and bool(_NO_CHOICES.fullmatch(self.choices))

    def counts(self) -> Counts:
        for nested in (self.response, self.message):
            if self.usage is None and _OBJECT.match(nested):
                return _counts(parse(memoryview(nested)).usage)
        return _counts(self.usage)

    def parsed_choices(self) -> list[Choice]:
        with suppress(ValueError):
            return _choices_decoder.decode(self.choices)
        return []


_document_decoder = msgspec.json.Decoder(Document)
_choices_decoder = msgspec.json.Decoder(list[Choice])


def parse(data: Buffer | memoryview) -> Document:
    """What is not a JSON object gives an empty document."""
    with suppress(ValueError, RecursionError, OSError):
        return decode_leniently(_document_decoder.decode, data)
    return Document()


def tokens_of(counts: Counts) -> Tokens | None:
    sent = counts.get("prompt_tokens", counts.get("input_tokens"))
    made = counts.get("completion_tokens", counts.get("output_tokens"))
    if sent is None and made is None:  # Rerankers make no tokens, and give only a total.
        sent = counts.get("total_tokens")
    read = counts.get("cache_read_input_tokens", 0)
    in_cache = read + counts.get("cache_creation_input_tokens", 0)
    if "prompt_tokens" not in counts:  # The Messages API counts its cache apart from its input.
        sent = (sent or 0) + in_cache
    elif sent:  # xAI and Gemini count reasoning in the total alone.
        made = max(made or 0, counts.get("total_tokens", 0) - sent - in_cache)
    # Some servers fill in zeros when they have not counted.
    return (
        Tokens(sent or 0, made or 0, counts.get("cached_tokens") or read) if sent or made else None
    )


def _counts(usage: object) -> Counts:
    """A number that makes no sense is left out, so that it does not spoil the others."""
    if not isinstance(usage, dict):
        return {}
    for name in ("prompt_tokens_details", "input_tokens_details", "input_token_details"):
        if isinstance(details := usage.get(name), dict):
            usage = usage | {"cached_tokens": details.get("cached_tokens")}
    return {name: int(value) for name, value in usage.items() if _is_count(value)}


def _is_count(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and 0 <= value <= MAX_COUNT
