"""A request's head, and what can be decided from it alone. Nothing here does I/O."""

import re
from urllib.parse import unquote_to_bytes

from towpath.gateway.errors import ApiError
from towpath.gateway.files import Config, Model
from towpath.wire.endpoint import GROUP_HEADER, RELAY_HEADER, RELAY_KEY
from towpath.wire.gateway import NO_KEY, KeyGrant, key_hash

Headers = list[tuple[bytes, bytes]]
"""Names are in lower case."""

HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection te trailer transfer-encoding upgrade".split()
)
_NOT_FORWARDED = HOP_BY_HOP | {
    b"content-length",
    b"content-type",
    b"expect",
    # Without these two, servers send replies that the gateway can read.
    b"accept-encoding",
    b"sec-websocket-extensions",
}
# Where the gateway has checked the origin, Ollama would still refuse a page that it allows.
_NOT_FORWARDED_FROM_ENDPOINT = _NOT_FORWARDED | {b"origin"}
KEY_HEADERS = frozenset([b"authorization", b"x-api-key", b"api-key"])
_PROTOCOLS = b"sec-websocket-protocol"
_NOT_FORWARDED_WITH_KEYS = _NOT_FORWARDED_FROM_ENDPOINT | KEY_HEADERS | {_PROTOCOLS}
_KEY_PROTOCOL = b"openai-insecure-api-key."
"""A browser cannot give a WebSocket a header, so OpenAI's client offers its key as a protocol."""
_DOT_SEGMENT = re.compile(rb"[/\\]\.\.(?:[/\\;?#\x00- ]|$)")
_SITE = re.compile(rb"\Ahttps?://[^/?]*", re.IGNORECASE)
ANYONE = KeyGrant(name=NO_KEY)
_ADMIN = KeyGrant(name=RELAY_KEY)
_RELAY_HEADER, _GROUP_HEADER = RELAY_HEADER.encode(), GROUP_HEADER.encode()


class Request:
    def __init__(self, method: bytes, target: bytes, headers: Headers) -> None:
        self.method = method
        # A client that takes the node for an HTTP proxy sends a whole URL.
        self.path, _, self.query = _SITE.sub(b"", target).partition(b"?")
        self.plain_path = unquote_to_bytes(self.path).rstrip(b"/")
        """The path as a server may come to read it."""
        self.headers = headers
        self.fields = dict(headers)
        """The last value of each header."""
        self.is_websocket = self.fields.get(b"upgrade", b"").lower() == b"websocket"
        self.own_route = self.fields.get(_GROUP_HEADER, b"").decode("latin-1")
        """The group key of the app whose own route this came by. It is empty for the endpoint."""
        self.key_digest = ""
        """The `key_hash` of the key that `grant` accepted."""
        self.model: str | None = None
        """As the client named it, once that is known."""

    @property
    def only_reads(self) -> bool:
        return self.method in (b"GET", b"HEAD", b"OPTIONS") and not self.is_websocket

    @property
    def content_type(self) -> bytes:
        return self.fields.get(b"content-type", b"")

    def protocols(self, *, keys: bool = False) -> list[bytes]:
        """The WebSocket protocols that the client offers: those that are keys, or the others."""
        lists = [value for name, value in self.headers if name == _PROTOCOLS]
        offered = b" ".join(lists).replace(b",", b" ").split()
        return [each for each in offered if each.startswith(_KEY_PROTOCOL) == keys]

    def check_path(self) -> None:
        """A server that resolves `..` must not be led to its paths outside /v1."""
        if not self.path.startswith(b"/v1/") or _DOT_SEGMENT.search(self.plain_path):
            raise ApiError(404, "The endpoint has no such path; try GET /v1/models.")
        if self.path.startswith(b"/v1/v1/"):
            raise ApiError(
                404,
                "The path has one /v1 too many; remove it from the base URL, since some clients, "
                "such as Anthropic's, add their own.",
            )

    def forwarded_headers(self, *, keys_required: bool) -> bytes:
        if keys_required:
            dropped = _NOT_FORWARDED_WITH_KEYS
        else:
            dropped = _NOT_FORWARDED if self.own_route else _NOT_FORWARDED_FROM_ENDPOINT
        lines = [b"%s: %s\r\n" % header for header in self.headers if header[0] not in dropped]
        # Of several content types, the server gets only the one by which the body was read.
        if self.content_type:
            lines.append(b"content-type: %s\r\n" % self.content_type)
        if keys_required and self.is_websocket and (protocols := self.protocols()):
            lines.append(b"%s: %s\r\n" % (_PROTOCOLS, b", ".join(protocols)))
        return b"".join(lines)

    def is_from_cluster(self, config: Config) -> bool:
        relay = self.fields.get(_RELAY_HEADER)
        return relay is not None and key_hash(relay) == config.relay_hash

    def grant(self, config: Config, now: float) -> KeyGrant:
        """What the caller may do. A client may send several keys, and any of them will do."""
        if self.is_from_cluster(config):
            return _ADMIN
        if not config.keys.required:
            return ANYONE
        scheme, _, bearer = self.fields.get(b"authorization", b"").partition(b" ")
        secrets = [bearer] if scheme.lower() == b"bearer" else []
        secrets += [self.fields.get(b"x-api-key", b""), self.fields.get(b"api-key", b"")]
        if self.is_websocket:
            secrets += [each.removeprefix(_KEY_PROTOCOL) for each in self.protocols(keys=True)]
        problem = "The request has no key; send one as `Authorization: Bearer KEY` or `x-api-key`."
        for secret in filter(None, secrets):
            grant = config.keys.grants.get(digest := key_hash(secret.strip()))
            if grant is None:
                problem = "The key is wrong or was revoked; make one with `towpath key create`."
            elif grant.expires_at is not None and now >= grant.expires_at:
                problem = "The key has expired; make a new one with `towpath key create`."
            else:
                self.key_digest = digest
                return grant
        raise ApiError(401, problem, "invalid_api_key")


def may_use(grant: KeyGrant, name: str) -> bool:
    return grant.models is None or name in grant.models


def models_behind(config: Config, grant: KeyGrant, own_route: str) -> list[str]:
    """The models of an app. On its own route the server chooses, so the key must open them all."""
    models = config.own_routes.get(own_route, [])
    if grant.models is not None and not (models and set(models) <= set(grant.models)):
        raise ApiError(403, "This route needs a key that opens all of its app's models.")
    return models


def find_model(config: Config, grant: KeyGrant, name: str) -> Model:
    """The answer does not tell a key which models exist beyond its own."""
    model = config.models.get(name)
    if model is None or not may_use(grant, name):
        raise ApiError(
            404,
            f"The model {name[:256]!r} does not exist, or this key may not use it; "
            "GET /v1/models lists those that it may.",
            "model_not_found",
        )
    return model
