"""Which replies lead to another attempt. `outgoing.py` says how that attempt differs."""

from towpath.gateway.files import Config
from towpath.gateway.outgoing import Cause, Outgoing, Refusal
from towpath.gateway.upstream import Reply
from towpath.wire.endpoint import ERROR_HEADER, RENAMED

MAX_RESENDS = 40
PROXY_ERROR = ERROR_HEADER.encode()


def refusal_in(
    reply: Reply, sent: Outgoing, config: Config, earlier: list[Refusal]
) -> Refusal | None:
    """Why the request should be sent again, or None if this reply is for the client."""
    if len(earlier) >= MAX_RESENDS:
        return None
    if kind := reply.fields.get(PROXY_ERROR):
        return Refusal(Cause.RENAMED, sent.served_as) if kind == RENAMED.encode() else None
    model = config.models.get(sent.model) if sent.served_as else None
    if reply.status == 404 and model and any(n.name != sent.served_as for n in model.served_as):
        return Refusal(Cause.NOT_FOUND, sent.served_as)
    return None
