"""The backup file: every record of a cluster, whichever store it came from."""

import hashlib
import json
from pathlib import Path

from pydantic import ValidationError

from towpath.config.text import to_text
from towpath.controller.serving.restore import with_later_keys_and_usage
from towpath.controller.serving.usage import with_reported
from towpath.controller.state.cluster_state import ClusterState
from towpath.controller.state.formats import FORMAT as RECORDS_FORMAT
from towpath.controller.state.formats import UnreadableRecords, parse_records
from towpath.controller.state.records import ClusterRecord, Record
from towpath.controller.state.refusals import Conflict, Invalid
from towpath.controller.store import StoredTexts, WriteRefused
from towpath.system.files import write_private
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


def _texts(state: ClusterState) -> StoredTexts:
    return {record.path: record.text() for record in state.records()}


def _backup_of(records: StoredTexts, now: float) -> Backup:
    return Backup(towpath_backup=FORMAT, created_at=now, sha256=_checksum(records), records=records)


def back_up(state: ClusterState) -> Backup:
    return _backup_of(_texts(with_reported(state)), state.wall)


def migrate(state: ClusterState, stored: StoredTexts, backup_file: Path) -> StoredTexts:
    """Return every record in the newest format, once the `stored` ones are safe in a backup.

    The release that wrote them can restore that backup, which is the only way back to it.
    """
    try:
        write_private(backup_file, _backup_of(stored, state.wall).model_dump_json().encode())
    except OSError as error:
        raise WriteRefused(
            f"Cannot write {backup_file} ({error.strerror}), so the store is not migrated yet; "
            "free space on its disk, or repair it."
        ) from error
    return _texts(state)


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


def check_may_replace(state: ClusterState, *, force: bool) -> None:
    if state.apps and not force:
        raise Conflict(
            f"This cluster has apps ({len(state.apps)}), which a restore replaces; add --force.",
        )


def restored(state: ClusterState, records: list[Record], *, force: bool) -> list[Record]:
    """The records to store. They keep the present term, since agents refuse a lower one."""
    check_may_replace(state, force=force)
    return [
        record.but(term=max(record.term, state.cluster.term), format=RECORDS_FORMAT, restored=True)
        if isinstance(record, ClusterRecord)
        else record
        for record in with_later_keys_and_usage(state, records)
    ]
