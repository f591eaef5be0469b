"""Which requests may go to a provider.

All clients share one account there. So only the calls that run a model are relayed, and none that
names something stored in that account.
"""

import json
import re
from collections.abc import Iterator
from urllib.parse import unquote_to_bytes

from towpath.gateway.errors import ApiError, bad_request
from towpath.gateway.request import Request
from towpath.gateway.spool import Buffer

_RUN_A_MODEL = frozenset(
    b"/v1/" + path
    for path in b"""chat/completions completions embeddings moderations rerank
    responses responses/compact responses/input_tokens messages messages/count_tokens
    audio/speech audio/transcriptions audio/translations
    images/generations images/edits images/variations""".split()
)
_TAKE_DOCUMENTS = (b"/v1/embeddings", b"/v1/rerank")
"""These read nothing stored, and their documents may have members of any name."""
_STORED = ("conversation", "file_id", "file_ids", "vector_store_ids", "container", "container_id")
_PREVIOUS = "previous_response_id"
_USERS_OWN = ("parameters", "input_schema", "schema", "output_schema", "guided_json", "metadata")
"""Under these members, names are the client's own and mean nothing to the provider."""
_SUSPECT = b"|".join(name.encode() for name in (*_STORED, _PREVIOUS))
_IN_FORM = re.compile(rb"(?i)\bname\*?=[^;\r\n]{0,200}?(%s)" % _SUSPECT)
_IN_QUERY = re.compile(rb"(?i)(%s)" % _SUSPECT)
# Without any of these a body need not be decoded. An escape could spell any of the others.
_IN_JSON = re.compile(rb'(?i)"(%s|id|prompt)"|\\u00[4-7]' % _SUSPECT)


class _Object(list[tuple[str, object]]):
    """A JSON object with all of its members, since the provider may read either of two twins."""

    def all(self, name: str) -> list[object]:
        return [value for key, value in self if key.lower() == name and value is not None]


def problem_with(request: Request, body: Buffer, *, is_follow_up: bool) -> ApiError | None:
    """`is_follow_up` says that the path has a response id of ours."""
    runs_a_model = request.method == b"POST" and request.path in _RUN_A_MODEL
    if (
        request.is_websocket
    ):  # Its messages could name anything. At this status Codex turns to HTTP.
        return ApiError(426, "A provider's models take no WebSockets here; use HTTP.")
    if not (runs_a_model or is_follow_up):
        return ApiError(404, "Only calls that run a model go to a provider; check the path.")
    try:
        name = next(_stored_things(request, body), None)
    except (ValueError, RecursionError):
        return bad_request("A provider takes JSON or a multipart form; send one of those.")
    if name is None:
        return None
    return bad_request(
        f"The request has `{name}`, which names something in the provider's account that all "
        "clients share; send the content itself."
    )


def _stored_things(request: Request, body: Buffer) -> Iterator[str]:
    yield from (name.decode() for name in _IN_QUERY.findall(unquote_to_bytes(request.query)))
    if request.content_type.lower().startswith(b"multipart/") and body[:1] != b"{":
        yield from (name.decode() for name in _IN_FORM.findall(body))
    elif body and (body[:1] != b"{" or _IN_JSON.search(body)):
        top = json.loads(body[:], object_pairs_hook=_Object)
        if not isinstance(top, _Object):
            raise ValueError
        if request.path not in _TAKE_DOCUMENTS:
            yield from _at_the_top(top)
            yield from _anywhere(top)


def _at_the_top(top: _Object) -> Iterator[str]:
    spellings = [name for name, _ in top if name.lower() == _PREVIOUS]
    if spellings not in ([], [_PREVIOUS]):  # The gateway has checked only that one.
        yield _PREVIOUS
    if any(isinstance(prompt, _Object) for prompt in top.all("prompt")):
        yield "prompt"
    for items in top.all("input"):
        for item in items if isinstance(items, list) else ():
            has_id = isinstance(item, _Object) and item.all("id")
            if has_id and not (item.all("type") or item.all("role")):  # A reference needs no type.
                yield "item_reference"


def _anywhere(value: object) -> Iterator[str]:
    if isinstance(value, _Object):
        types = value.all("type")
        if "item_reference" in types:
            yield "item_reference"
        for name, member in value:
            name = name.lower()
            is_new_container = isinstance(member, _Object) and member.all("type") == ["auto"]
            if name in _STORED and member and not (name == "container" and is_new_container):
                yield name
            if name not in _USERS_OWN and (name, types) != ("input", ["tool_use"]):
                yield from _anywhere(member)
    elif isinstance(value, list):
        for item in value:
            yield from _anywhere(item)
