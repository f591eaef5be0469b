"""Reads the records of a store or a backup, in the format of this release or of any earlier one."""

import json
from collections.abc import Mapping
from typing import Any

from towpath.controller.state.lifecycle import Life
from towpath.controller.state.records import ClusterRecord, NodeRecord, Record, ReplicaRecord
from towpath.wire.base import Wire

FORMAT = 3
"""The one format that this release writes. A release that changes any record raises it, so that
earlier releases refuse the store and do not misread it."""

_KINDS = {kind.TABLE: kind for kind in Record.__subclasses__()}
_CLUSTER = f"{ClusterRecord.TABLE}/self"
_STATES = {
    ("queued", None): Life.QUEUED,
    ("queued", "asleep"): Life.QUEUED_TO_WAKE,
    ("wanted", "waking"): Life.WAKING,
    ("draining", None): Life.DRAINING,
    ("draining", "due"): Life.DRAINING_TO_SLEEP,
    ("sleeping", "due"): Life.FALLING_ASLEEP,
    ("sleeping", "asleep"): Life.ASLEEP,
    ("stopping", "asleep"): Life.STOPPING_ASLEEP,
}


class UnreadableRecords(Exception):
    """Records are damaged, or come from a later release."""


class _Versioned(Wire):
    format: int


def parse_records(texts: Mapping[str, str]) -> list[Record]:
    """Parse every record. Raise if any is unreadable, so that a partial state is never used.

    A member that an earlier format lacks gets its default. The `ClusterRecord` keeps the number of
    the format that was read.
    """
    path = _CLUSTER
    records: list[Record] = []
    try:
        if texts and (found := _Versioned.model_validate_json(texts[path]).format) > FORMAT:
            raise UnreadableRecords(
                f"it has format {found} and this release reads up to {FORMAT}; upgrade Towpath"
            )
        for path, text in texts.items():
            kind = _KINDS[path.partition("/")[0]]
            is_old = kind is ReplicaRecord and found < 3
            records.append(_with_one_state(text) if is_old else kind.model_validate_json(text))
            if isinstance(cluster := records[-1], ClusterRecord) and found < 3:
                records[-1] = cluster.but(encryption="off")
        nodes = {record.name for record in records if isinstance(record, NodeRecord)}
        for record in records:
            if isinstance(record, ReplicaRecord) and record.node not in nodes:
                path = f"{NodeRecord.TABLE}/{record.node}"
                raise KeyError(path)
    except (KeyError, TypeError, ValueError) as error:
        raise UnreadableRecords(
            f"its record {path!r} is damaged or missing; restore from a good backup"
        ) from error
    return records


def _with_one_state(text: str) -> ReplicaRecord:
    """Formats 1 and 2 spread a replica's state over five members."""
    old: dict[str, Any] = {"sleep": None, **json.loads(text)}
    match old["stage"], old["sleep"]:
        case "wanted", None if old["ready"]:
            state = Life.MOVING if old["moving"] else Life.READY
        case "wanted", None:
            state = Life.UNREADY if old["served"] else Life.STARTING
        case "stopping", sleep if sleep != "asleep":
            state = Life.STOPPING if old["served"] else Life.STOPPING_UNUSED
        case pair:
            state = _STATES[pair]
    dismissed = "surplus" if state is Life.DRAINING_TO_SLEEP else None
    return ReplicaRecord.model_validate(old | {"state": state, "dismissed": dismissed})
