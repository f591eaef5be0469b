"""Names, labels and routes, which settings and reports have as well as apps."""

import re
from collections.abc import Callable
from typing import Annotated

from pydantic import AfterValidator, Field


def matching(pattern: str, remedy: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text[:80]!r} is not allowed; {remedy}")
        return text

    return check


check_name = matching(
    r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}",
    "use up to 63 letters, digits, '-', '_' and '.', starting with a letter or digit",
)
_check_route = matching(
    r"(?=.{1,200}$)(/|(/(?!\.\.?(/|$))[A-Za-z0-9._~@:+=-]+)+/?)",
    "start with '/', and use up to 200 letters, digits and . _ ~ @ : + = - between single slashes",
)


def _route(text: str) -> str:
    route = _check_route(text).rstrip("/") or "/"
    if f"{route}/".startswith("/-/"):
        raise ValueError("/-/ is reserved for the proxy's own pages; choose another route")
    return route


Name = Annotated[str, AfterValidator(check_name)]
RoutePrefix = Annotated[str, AfterValidator(_route)]
Labels = Annotated[
    dict[
        Annotated[str, Field(min_length=1, max_length=253)], Annotated[str, Field(max_length=253)]
    ],
    Field(max_length=64),
]
