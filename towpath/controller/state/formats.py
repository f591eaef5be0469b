"""Reads the records of a store or a backup, in the format of this release or of any earlier one."""

from collections.abc import Mapping

from pydantic import ValidationError

from towpath.controller.state.records import ClusterRecord, NodeRecord, Record, ReplicaRecord
from towpath.wire.base import Wire

FORMAT = 3
"""The one format that this release writes. A release that changes any record raises it, so that
earlier releases refuse the store and do not misread it."""

_KINDS = {kind.TABLE: kind for kind in Record.__subclasses__()}
_CLUSTER = f"{ClusterRecord.TABLE}/self"


class UnreadableRecords(Exception):
    """Records are damaged, or come from a later release."""


class _Versioned(Wire):
    format: int


def parse_records(texts: Mapping[str, str]) -> list[Record]:
    """Parse every record. Raise if any is unreadable, so that a partial state is never used.

    Each format so far has only added members, so a record of an earlier one needs only their
    defaults. The `ClusterRecord` keeps the number of the format that was read.
    """
    path = _CLUSTER
    records: list[Record] = []
    try:
        if texts and (found := _Versioned.model_validate_json(texts[path]).format) > FORMAT:
            raise UnreadableRecords(
                f"it has format {found} and this release reads up to {FORMAT}; upgrade Towpath"
            )
        for path, text in texts.items():
            records.append(_KINDS[path.partition("/")[0]].model_validate_json(text))
        nodes = {record.name for record in records if isinstance(record, NodeRecord)}
        for record in records:
            if isinstance(record, ReplicaRecord) and record.node not in nodes:
                path = f"{NodeRecord.TABLE}/{record.node}"
                raise KeyError(path)
    except (KeyError, ValidationError) as error:
        raise UnreadableRecords(
            f"its record {path!r} is damaged or missing; restore from a good backup"
        ) from error
    return records
