"""Which web pages may call the endpoint from a browser."""

from towpath.gateway.errors import ApiError
from towpath.gateway.files import Config
from towpath.gateway.request import KEY_HEADERS, Request


def applies(request: Request, config: Config) -> bool:
    """An app decides for its own route until a key exists. A preflight shows no key, so from then
    on it must not reach the app."""
    return not request.own_route or config.keys.required


def reply_headers(request: Request, origins: list[str]) -> bytes:
    """The CORS headers for any reply to this request. Raises a 403 for a page not listed."""
    origin = request.fields.get(b"origin")
    if origin is None:
        return b""
    if "*" in origins or origin.decode("latin-1") in origins:
        return (
            b"access-control-allow-origin: %s\r\naccess-control-expose-headers: *\r\n"
            b"vary: origin\r\n" % origin
        )
    # A browser sends these headers to another origin only after a preflight, which is refused.
    # So this caller is a program that merely sets Origin, as some WebSocket clients do.
    if not KEY_HEADERS.isdisjoint(request.fields):
        return b""
    # Withholding the headers is not enough: browsers send a form or a WebSocket without asking.
    raise ApiError(
        403, "Browsers may not call the endpoint from this origin; add it to --gateway-origins."
    )


def preflight_headers(request: Request) -> bytes:
    method = request.fields.get(b"access-control-request-method", b"POST")
    headers = request.fields.get(b"access-control-request-headers", b"")
    return (
        b"access-control-allow-methods: %s\r\naccess-control-allow-headers: %s\r\n"
        b"access-control-max-age: 600\r\n" % (method, headers)
    )
