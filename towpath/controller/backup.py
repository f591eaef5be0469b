"""The backup file: every record of a cluster, whichever store it came from."""

import hashlib
import json

from pydantic import ValidationError

from towpath.config.text import to_text
from towpath.controller.endpoint.restore import with_later_keys_and_usage
from towpath.controller.endpoint.usage import store_reported
from towpath.controller.refusals import Conflict, Invalid
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.records import (
    ClusterRecord,
    Record,
    UnreadableRecords,
    parse_records,
)
from towpath.wire.base import Wire

FORMAT = 1
MAX_BYTES = 256 * 2**20


class _Header(Wire):
    towpath_backup: int


class Backup(_Header):
    created_at: float
    sha256: str
    records: dict[str, str]


def _checksum(records: dict[str, str]) -> str:
    # One call of `json.dumps` would keep every other thread waiting until it is done.
    digest = hashlib.sha256()
    for piece in json.JSONEncoder(sort_keys=True).iterencode(records):
        digest.update(piece.encode())
    return digest.hexdigest()


def back_up(state: ClusterState) -> Backup:
    store_reported(state)
    records = {record.path: record.text() for record in state.records()}
    return Backup(
        towpath_backup=FORMAT, created_at=state.wall, sha256=_checksum(records), records=records
    )


def read_backup(data: bytes) -> list[Record]:
    try:
        text = to_text(data)
        if (found := _Header.model_validate_json(text).towpath_backup) > FORMAT:
            raise UnreadableRecords(
                f"it has format {found} and this release reads up to {FORMAT}; upgrade Towpath"
            )
        backup = Backup.model_validate_json(text)
        if not backup.records or backup.sha256 != _checksum(backup.records):
            raise UnreadableRecords(
                "its checksum is wrong, so it was edited or damaged; use another"
            )
        return parse_records(backup.records)
    except (ValidationError, UnicodeDecodeError):
        raise Invalid("That is not a whole backup; make one with `towpath backup`.") from None
    except UnreadableRecords as error:
        raise Invalid(f"The backup cannot be restored: {error}.") from None


def restored(state: ClusterState, records: list[Record], *, force: bool) -> list[Record]:
    """The records to store. They keep the present term, since agents refuse a lower one."""
    if state.apps and not force:
        raise Conflict(
            f"This cluster has apps ({len(state.apps)}), which a restore replaces; add --force.",
        )
    return [
        record.but(term=max(record.term, state.cluster.term), restored=True)
        if isinstance(record, ClusterRecord)
        else record
        for record in with_later_keys_and_usage(state, records)
    ]
