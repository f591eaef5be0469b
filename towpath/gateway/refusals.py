"""Which replies lead to another attempt. `outgoing.py` says how that attempt differs."""

from towpath.gateway.files import Config
from towpath.gateway.outgoing import Cause, Outgoing, Refusal
from towpath.gateway.upstream import Reply
from towpath.wire.endpoint import ERROR_HEADER, RENAMED

MAX_RESENDS = 40
"""How often a request is sent again that no replica has seen."""
MAX_NOT_FOUND = 5
PROXY_ERROR = ERROR_HEADER.encode()


def refusal_in(
    reply: Reply, sent: Outgoing, then: Config, now: Config, earlier: list[Refusal]
) -> Refusal | None:
    """Why the request should be sent again, or None if this reply is for the client.

    `then` is the config with which it was sent.
    """
    if kind := reply.fields.get(PROXY_ERROR):
        renamed = kind == RENAMED.encode() and len(earlier) < MAX_RESENDS
        return Refusal(Cause.RENAMED, sent.model, sent.served_as) if renamed else None
    if reply.status in (400, 422) and sent.hide_usage:
        return Refusal(Cause.NO_USAGE, sent.model, sent.served_as)
    if reply.status == 404 and _may_have_another_name(sent, then, now):
        tried = sum(refusal.cause is Cause.NOT_FOUND for refusal in earlier)
        return (
            Refusal(Cause.NOT_FOUND, sent.model, sent.served_as) if tried < MAX_NOT_FOUND else None
        )
    return None


def _may_have_another_name(sent: Outgoing, then: Config, now: Config) -> bool:
    """The proxy keeps two names apart, so a 404 is then the server's real answer.

    It does not keep a third apart, nor one that static targets take on while a request is queued.
    """
    if not sent.served_as or sent.app.provider or sent.model not in now.models:
        return False
    before, after = ({each.name for each in c.models[sent.model].served_as} for c in (then, now))
    return after != {sent.served_as} and (after != before or len(after) > 2)
