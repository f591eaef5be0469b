"""What passes to a provider and back. Headers pass only if they are listed here."""

import json
from urllib.parse import urlsplit

from towpath.gateway.errors import ApiError
from towpath.gateway.files import Provider
from towpath.gateway.request import Request
from towpath.gateway.rewriting import Replacer
from towpath.gateway.upstream import Reply
from towpath.wire.endpoint import API_PREFIX
from towpath.wire.request_limits import HOPS_HEADER, HOPS_VALUE

_SENT = frozenset(
    b"accept anthropic-version anthropic-beta openai-beta traceparent tracestate user-agent "
    b"x-request-id %s".replace(b"%s", HOPS_HEADER.encode()).split()
)
_RETURNED = frozenset(
    b"content-type content-length content-disposition cache-control retry-after retry-after-ms "
    b"x-should-retry".split()
)
_HOP = f"{HOPS_HEADER}: {HOPS_VALUE}\r\n".encode()
_SHORTEST_SECRET = 12
"""A shorter key, such as `none`, may occur in an answer by chance. It is hidden only in errors."""


def head(provider: Provider, request: Request, path: bytes, query: bytes, extra: bytes) -> bytes:
    url = urlsplit(provider.url)
    target = (url.path or API_PREFIX).encode() + path.removeprefix(API_PREFIX.encode())
    lines = [b"%s: %s\r\n" % header for header in request.headers if header[0] in _SENT]
    if request.content_type:
        lines.append(b"content-type: %s\r\n" % _content_type(request))
    if provider.key:
        form = b"x-api-key: %s" if path.startswith(b"/v1/messages") else b"authorization: Bearer %s"
        lines.append(form % provider.key.encode() + b"\r\n")
    return b"%s %s HTTP/1.1\r\nhost: %s\r\naccept-encoding: identity\r\n%s%s%s\r\n" % (
        request.method,
        target + b"?" * bool(query) + query,
        url.netloc.encode(),
        b"".join(lines),
        _HOP,
        extra,
    )


def _content_type(request: Request) -> bytes:
    """The body was checked as a multipart form or as JSON, so it must not be read as another."""
    is_form = request.content_type.lower().startswith(b"multipart/")
    return request.content_type if is_form else b"application/json"


def failure_in(reply: Reply, model: str) -> ApiError | None:
    """For a reply that no client may see. A refusal often quotes a part of the key."""
    if reply.status in (401, 403):
        problem = f"refused its key with a {reply.status}; check the secret and the account"
    elif reply.status < 200 or 300 <= reply.status < 400:
        problem = f"answered {reply.status}, and no redirect is followed; correct its url"
    elif reply.fields.get(b"content-encoding", b"identity") != b"identity":
        problem = "sent a compressed reply, though it was asked not to; check its url"
    else:
        return None
    return ApiError(502, f"The provider of {model} {problem}.")


def for_client(reply: Reply, provider: Provider) -> tuple[Reply, Replacer | None]:
    """The reply's head, and what hides the key in its body without changing the length."""
    key = provider.key or ""
    headers = [
        (n, v) for n, v in reply.headers if n in _RETURNED and not (key and key.encode() in v)
    ]
    kept = Reply(reply.status, headers, dict(headers))
    if len(key) < (1 if reply.status >= 400 else _SHORTEST_SECRET):
        return kept, None
    escaped = json.dumps(key)[1:-1]
    forms = {form.encode() for form in (key, escaped, escaped.replace("/", "\\/"))}
    return kept, Replacer({form: b"*" * len(form) for form in forms})
