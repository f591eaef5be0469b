"""Spares the parsing of a report that differs from the one before only in its two numbers.

A node at rest sends no other kind. The copy shares its parts with the earlier report, so comparing
the two is quick as well.
"""

import re
from typing import NamedTuple

from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.effects import Effects, Memory
from towpath.controller.state.records import NodeRecord
from towpath.wire.report import Report

_BEGINNING = re.compile(
    rb'(\{"cluster":(?:null|"\w*"),"session":"\w*"),'
    rb'"sequence":(\d{1,18}),"acknowledged":(\d{1,18}),'
)
"""As an agent writes it. A body that begins in any other way is always parsed."""


class _Parsed(NamedTuple):
    before_numbers: bytes
    after_numbers: bytes
    report: Report


_LAST_PARSED = Memory[_Parsed | None](NodeRecord, None)


def remember(state: ClusterState, node: str, body: bytes, report: Report) -> Effects:
    if node in state.nodes and (found := _BEGINNING.match(body)):
        yield _LAST_PARSED.set(node, _Parsed(found[1], body[found.end() :], report))


def recognize(state: ClusterState, node: str, body: bytes) -> Report | None:
    """The report in this body, if it is a repetition."""
    last, found = _LAST_PARSED.of(state, node), _BEGINNING.match(body)
    if not (last and found) or (found[1], body[found.end() :]) != last[:2]:
        return None
    return last.report.model_copy(update={"sequence": int(found[2]), "acknowledged": int(found[3])})
