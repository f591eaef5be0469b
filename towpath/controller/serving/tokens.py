"""Ends the tokens that expire."""

from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import AddEvent, AwaitTime, Drop, Effects

_LOOK_AGAIN_S = 60
"""The wall clock may be set meanwhile."""


def drop_expired(state: ClusterState) -> Effects:
    for token in state.tokens.values():
        if token.expires_at and token.expires_at <= state.wall:
            yield from (Drop(token), AddEvent("revoke token", f"{token.key} has expired"))
        elif token.expires_at:
            yield AwaitTime(state.now + min(token.expires_at - state.wall, _LOOK_AGAIN_S))
