"""Tokens. Only their hashes are stored; they are long and random, so a plain hash is enough."""

import secrets
from pathlib import Path

from towpath.config.text import to_text
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, Drop, Effects, Outcome
from towpath.controller.state.records import TokenRecord
from towpath.controller.state.refusals import Conflict, NotFound
from towpath.system.errors import DaemonError
from towpath.system.files import write_private
from towpath.system.trust import TOKEN_ID_LENGTH, token_digest
from towpath.wire.status import Role, TokenInfo

MAX_TOKENS = 1000


def saved_admin_token(directory: Path) -> str:
    """The token of a controller that was given none, made at its first start."""
    path = directory / "admin.token"
    try:
        if not path.exists():
            write_private(path, f"{secrets.token_hex(24)}\n".encode())
        token = to_text(path.read_bytes()).strip()
    except (OSError, UnicodeDecodeError) as error:
        raise DaemonError(f"Cannot use {path} ({error}); fix it or set TOWPATH_TOKEN.") from error
    if not token:
        raise DaemonError(f"{path} is empty; remove it to get a new token, or set TOWPATH_TOKEN.")
    return token


def find(state: ClusterState, token: str) -> TokenRecord | None:
    hashed = token_digest(token)
    record = state.tokens.get(hashed[:TOKEN_ID_LENGTH])
    if record and record.expires_at and record.expires_at <= state.wall:
        return None
    return record if record and secrets.compare_digest(record.digest, hashed) else None


def add(
    state: ClusterState,
    token: str,
    role: Role,
    name: str | None = None,
    lifetime_s: float | None = None,
) -> Outcome[TokenInfo]:
    now = round(state.wall, 3)
    record = TokenRecord(
        digest=token_digest(token),
        role=role,
        created_at=now,
        name=name,
        expires_at=lifetime_s and now + lifetime_s,
    )
    yield from (record, AddEvent("create token", f"{record.key} has the role {role}"))
    return _info(record, token)


def _info(record: TokenRecord, token: str | None = None) -> TokenInfo:
    return TokenInfo(id=record.key, token=token, **record.model_dump(exclude={"digest"}))


def create(
    state: ClusterState, role: Role, name: str | None = None, lifetime_s: float | None = None
) -> Outcome[TokenInfo]:
    if len(state.tokens) >= MAX_TOKENS:
        raise Conflict(f"A cluster has at most {MAX_TOKENS} tokens; revoke some first.")
    return add(state, secrets.token_hex(24), role, name, lifetime_s)


def listed(state: ClusterState) -> list[TokenInfo]:
    records = sorted(state.tokens.values(), key=lambda record: (record.created_at, record.key))
    return list(map(_info, records))


def revoke(state: ClusterState, token_id: str, own_token: str) -> Effects:
    if (record := state.tokens.get(token_id)) is None:
        raise NotFound(f"There is no token {token_id[:40]!r}; `towpath token list` shows ids.")
    if record.digest == token_digest(own_token):
        raise Conflict(
            "That is the controller's own token, which it would add again at its next start; "
            "first restart it with another TOWPATH_TOKEN.",
        )
    yield from (Drop(record), AddEvent("revoke token", f"an operator revoked {token_id}"))
