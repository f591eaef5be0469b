"""What one request holds of its key's limits, what it has used, and its entry in the log."""

import time

from towpath.gateway.counting import limits
from towpath.gateway.counting.accounts import Accounts
from towpath.gateway.counting.limits import Share
from towpath.gateway.counting.meters import Sizer
from towpath.gateway.counting.reported import Tokens
from towpath.gateway.counting.request_log import Entry
from towpath.gateway.outgoing import Outgoing
from towpath.gateway.request import Request
from towpath.wire.gateway import NANO, KeyGrant

_NO_SHARE = Share()


class Bill:
    def __init__(self, accounts: Accounts, request: Request) -> None:
        self._accounts, self._share = accounts, _NO_SHARE
        self._began = self._received = time.monotonic()
        self._taken: float | None = None
        self.spent_all = False
        fields = request.fields
        self.entry = Entry(
            time.time(),
            fields.get(b"x-request-id", b"")[:512].decode("latin-1"),
            request.method.decode(),
            request.path[:200].decode("latin-1"),
        )
        if traceparent := fields.get(b"traceparent"):
            self.entry.traceparent = traceparent[:100].decode("latin-1")

    def received(self) -> None:
        self._received = time.monotonic()

    def taken(self, seconds_ago: float) -> None:
        """Note when the server that answers got the request."""
        self._taken = max(time.monotonic() - seconds_ago, self._received)

    def first_token(self, model: str) -> None:
        seconds = time.monotonic() - self._received
        self.entry.first_token_s = round(seconds, 3)
        self._accounts.totals.observe("first_token", model, seconds)

    async def reserve(
        self, grant: KeyGrant, sent: Outgoing, size: Sizer | None, wait_s: float
    ) -> None:
        tokens = cost = 0
        if size and (grant.tokens_per_day or grant.budget_per_month):
            measured = size()
            most = Tokens(measured.input, measured.most - measured.input)
            tokens = measured.most if grant.tokens_per_day else 0
            cost = max(map(most.cost, sent.prices)) if grant.budget_per_month else 0
        if (share := Share(tokens, cost, int(bool(grant.max_concurrent)))) != _NO_SHARE:
            await self._accounts.reserve(grant, share, wait_s)
            self._share = share

    def spend(
        self, grant: KeyGrant, sent: Outgoing, tokens: Tokens | None, *, last: bool = False
    ) -> None:
        cost, entry = tokens.cost(sent.app.price) if tokens else 0, self.entry
        if limits.has_shares(grant):
            share = self._share if last else _NO_SHARE
            self.spent_all = not self._accounts.spend(grant, tokens, cost, share)
        if tokens and sent.model:
            self._accounts.totals.count_tokens(grant.name, sent.model, tokens, cost)
            entry.input_tokens += tokens.input
            entry.output_tokens += tokens.output
            entry.cached_tokens += tokens.cached
            entry.estimated |= tokens.estimated
            entry.cost += cost / NANO

    def close(self) -> Entry:
        entry, now = self.entry, time.monotonic()
        entry.total_s = round(now - self._began, 3)
        entry.wait_s = round((self._taken or now) - self._received, 3)
        if self._taken and entry.output_tokens and entry.served_by and now > self._taken:
            rate = entry.output_tokens / (now - self._taken)
            self._accounts.totals.observe("token_rate", entry.served_by, rate)
        return entry
