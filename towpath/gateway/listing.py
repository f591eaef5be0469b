"""GET /v1/models and /v1/models/ID. Each answer has the fields of both OpenAI and Anthropic."""

from typing import Any
from urllib.parse import unquote

import msgspec

from towpath.gateway.errors import ApiError
from towpath.gateway.files import Config, Model
from towpath.gateway.request import Request, find_model, may_use
from towpath.wire.gateway import KeyGrant

_PATH = b"/v1/models"


def is_listing(path: bytes) -> bool:
    return path == _PATH or path.startswith(_PATH + b"/")


def listing(config: Config, grant: KeyGrant, request: Request) -> bytes:
    if not request.only_reads:
        raise ApiError(405, "Clients cannot change or delete a model; change its app instead.")
    if name := unquote(request.path[len(_PATH) + 1 :]):
        return msgspec.json.encode(_describe(name, find_model(config, grant, name)))
    names = sorted(n for n, model in config.models.items() if model.listed and may_use(grant, n))
    page = {
        "object": "list",
        "data": [_describe(name, config.models[name]) for name in names],
        "has_more": False,
        "first_id": names[0] if names else None,
        "last_id": names[-1] if names else None,
    }
    return msgspec.json.encode(page)


def _describe(name: str, model: Model) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "type": "model",
        "display_name": name,
        "owned_by": "towpath",
        # Both clients require a date of release, and the epoch stands for an unknown one.
        "created": 0,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        # This is how llama-server tells it, so clients that know that server understand it.
        "status": {"value": "loaded" if model.loaded else "unloaded"},
    } | model.info
