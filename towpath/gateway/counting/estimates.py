"""Estimates tokens, for replies whose server reports none and for requests that still run.

The gateway has no tokenizer. Four bytes of text count as one token, as they roughly do in English,
and so does a KiB of an image, a sound or any other encoded data.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

from towpath.gateway.spool import Buffer

TEXT_BYTES = 4
DATA_BYTES = 1024
USUAL_OUTPUT = 4096
"""What is set aside for the reply to a request that has no `max_tokens`."""

_BASE64 = re.compile(rb'[",][A-Za-z0-9+/=]{1024,}+')
# Quotes inside a JSON string are escaped, so a model's own words cannot start a match.
_OUTPUT = re.compile(
    rb'"(content|text|delta|reasoning|reasoning_content|thinking|arguments|partial_json'
    rb'|response|b64_json)"\s*:\s*("(?:[^"\\]++|\\.)++)'
)


class RequestSize(NamedTuple):
    prompts: tuple[int, ...]
    """The estimated tokens of each prompt. Only the Completions API can have several."""
    choices: int = 1
    """How many answers each prompt gets."""
    max_output: int = USUAL_OUTPUT
    """The most tokens of one answer."""

    @property
    def input(self) -> int:
        return max(sum(self.prompts), 1)

    @property
    def answers(self) -> int:
        return len(self.prompts) * self.choices

    @property
    def most(self) -> int:
        return self.input + self.answers * self.max_output


def tokens_in_text(text: Buffer | memoryview) -> int:
    encoded = sum(found.end() - found.start() for found in _BASE64.finditer(text))
    return round((len(text) - encoded) / TEXT_BYTES) + tokens_in_data(encoded)


def tokens_in_data(size: int) -> int:
    return math.ceil(size / DATA_BYTES)


class OutputTally:
    """Adds up the output in JSON replies or events. Each piece of it is at least one token."""

    def __init__(self) -> None:
        self._by_member = Counter[bytes]()

    def add(self, data: Buffer) -> bool:
        """Returns whether `data` has any output."""
        found = None
        for found in _OUTPUT.finditer(data):
            start, end = found.span(2)
            short = end - start <= TEXT_BYTES + 2
            self._by_member[found[1]] += 1 if short else tokens_in_text(memoryview(data)[start:end])
        return found is not None

    @property
    def tokens(self) -> int:
        # The Responses API sends its output in `delta`, and then repeats it under other names.
        return self._by_member[b"delta"] or self._by_member.total()
