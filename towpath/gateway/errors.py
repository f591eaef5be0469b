"""The gateway's own errors, in one shape that the OpenAI and the Anthropic clients both parse."""

import msgspec

from towpath.wire.endpoint import API_PREFIX

MAX_RETRY_WAIT_S = 60
"""The longest wait that a client is left to sit out by itself. A limit per minute needs as much."""

# These are Anthropic's names. OpenAI's clients go by the status and `code`.
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class ApiError(Exception):
    """The message names the cause and the remedy."""

    def __init__(
        self, status: int, message: str, code: str | None = None, *, retry_after_s: int = 0
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.retry_after_s = status, code, retry_after_s
        self.more_headers = b""

    def headers(self) -> bytes:
        if self.status == 401:
            return b"www-authenticate: Bearer\r\n"
        headers = b"retry-after: %d\r\n" % self.retry_after_s if self.retry_after_s else b""
        if self.retry_after_s > MAX_RETRY_WAIT_S:
            # Anthropic's client would sleep for all that time, even past its own timeout.
            headers += b"x-should-retry: false\r\n"
        return headers + self.more_headers

    def body(self, route: str = API_PREFIX) -> bytes:
        """Messages name paths under /v1, and a client finds those under `route`."""
        message = str(self).replace(f"GET {API_PREFIX}/", f"GET {route.rstrip('/')}/")
        kind = _TYPES.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )
        error = {"type": kind, "message": message, "param": None, "code": self.code}
        return msgspec.json.encode({"type": "error", "error": error})


def bad_request(message: str) -> ApiError:
    return ApiError(400, message)


def from_proxy(status: int, sentence: str) -> ApiError:
    """The proxy says what went wrong; this adds what the caller can do about it."""
    if status == 503:
        remedy = "Try again shortly; `towpath status` shows the state of the model's app."
    elif status == 504:
        remedy = "Ask for a stream, or raise request_timeout."
    else:
        remedy = "Try again; `towpath logs` may show why the replica failed."
    cause = sentence[:1].upper() + sentence[1:].rstrip(".")
    return ApiError(status, f"{cause}. {remedy}", retry_after_s=1 if status == 503 else 0)
