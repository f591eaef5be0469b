"""The ids of stored responses, as clients see them.

Such an id is the server's own, with the model and the replica that have it, encrypted and bound to
the key that made it. So any node can lead a follow-up to its server, and none needs a table.
"""

import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from functools import lru_cache
from hashlib import sha512
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from towpath.gateway.destinations.fallbacks import fallbacks_of
from towpath.gateway.errors import ApiError
from towpath.gateway.files import Config
from towpath.gateway.request import Request
from towpath.wire.gateway import KeyGrant

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV

PATH = b"/v1/responses"
PROVIDER = ""
"""Stands for the replica when a provider has the response."""
MAX_ID_LENGTH = 4096

_PREFIX = "resp_"
_WITHOUT_ID = (PATH, PATH + b"/compact", PATH + b"/input_tokens")
_WITH_ID = re.compile(PATH + rb"/([^/]+)(/cancel|/input_items|)")


class Stored(NamedTuple):
    model: str
    replica: str
    id: str
    """As its server knows it."""


@lru_cache(maxsize=1)
def _cipher(secret: str | None) -> "AESSIV":
    # The import takes megabytes, and most gateways never see this API.
    from cryptography.hazmat.primitives.ciphers.aead import AESSIV

    return AESSIV(sha512(f"response ids {secret}".encode()).digest())


def _owner(request: Request) -> list[bytes]:
    return [b"key " + request.key_digest.encode()]


def seal(config: Config, request: Request, model: str, replica: str, id_: str) -> str:
    """The same response and key always give the same id."""
    data = msgspec.msgpack.encode(Stored(model, replica, id_))
    sealed = _cipher(config.relay_hash).encrypt(data, _owner(request))
    return _PREFIX + urlsafe_b64encode(sealed).decode().rstrip("=")


def unseal(config: Config, request: Request, text: str) -> Stored:
    """Raises a 404 unless this key made the response, and its server is still there."""
    from cryptography.exceptions import InvalidTag

    stored = None
    with suppress(InvalidTag, ValueError):
        sealed = urlsafe_b64decode(text[:MAX_ID_LENGTH].removeprefix(_PREFIX) + "==")
        data = _cipher(config.relay_hash).decrypt(sealed, _owner(request))
        stored = msgspec.msgpack.decode(data, type=Stored)
    if stored is None:
        raise _not_found("This key has no response with that id")
    app = config.app_of(stored.model) if stored.model in config.models else None
    if not (
        app and (app.provider if stored.replica == PROVIDER else stored.replica in app.replicas)
    ):
        raise _not_found("The server that had that response has gone")
    return stored


def model_for(config: Config, grant: KeyGrant, asked: str, follows: Stored) -> str:
    """The model of a follow-up: the one that it asks for, if that can see the response."""
    ours, theirs = config.app_of(asked), config.app_of(follows.model)
    accounts = [app.provider and (app.provider.url, app.provider.key) for app in (ours, theirs)]
    if ours is theirs or (accounts[0] and accounts[0] == accounts[1]):
        return asked
    if follows.model in fallbacks_of(config, grant, asked):
        return follows.model
    raise _not_found(f"That response is on the server of {follows.model}, and not of {asked}")


def in_path(request: Request) -> tuple[str, bytes] | None:
    """The id that a path under `PATH` names, and what follows it."""
    if request.plain_path in _WITHOUT_ID:
        return None
    if found := _WITH_ID.fullmatch(request.plain_path):
        return found[1].decode("latin-1"), found[2]
    raise ApiError(404, "The Responses API has no such path; check it.")


def _not_found(cause: str) -> ApiError:
    message = f"{cause}; send the whole conversation in place of its id."
    return ApiError(404, message, "previous_response_not_found")
