"""The log of requests for models. It has no part of a prompt or of a reply."""

from pydantic import Field

from towpath.wire.base import Wire

MAX_LISTED = 10_000


class LoggedRequest(Wire):
    at: float
    """When it began."""
    request_id: str
    node: str = ""
    key: str | None = None
    """None if it showed no valid key, and empty if it needed none."""
    model: str | None = None
    served_by: str | None = None
    """The model that answered, which differs from `model` after a fallback."""
    app: str | None = None
    replica: str | None = None
    method: str
    path: str
    status: int = 499
    """499 means that the client left before an answer."""
    reason: str | None = None
    """Why Towpath refused it, or passed it to a fallback."""
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    estimated: bool = False
    cost: float = 0
    wait_s: float = 0
    """Until a replica took it: in queues, for a cold start, and for its key's limits."""
    first_token_s: float | None = None
    total_s: float = 0
    traceparent: str | None = None


class RequestQuery(Wire):
    key: str | None = Field(None, max_length=100)
    model: str | None = Field(None, max_length=256)
    since: float | None = None
    """A Unix time."""
    limit: int = Field(100, ge=0, le=MAX_LISTED)
    """The newest that many."""
    cursor: dict[str, str] = {}


class RequestPage(Wire):
    requests: list[LoggedRequest]
    cursor: dict[str, str]
    """By node. Send it back to get only the requests that have ended since."""
    unreachable: list[str] = []
