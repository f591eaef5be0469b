"""What a dry run adds to a change: old and new values, and the files that differ."""

from collections.abc import Sequence
from typing import Literal

from towpath.controller.state.records import AppRecord
from towpath.spec.app import AppSpec
from towpath.wire.sources import Entry
from towpath.wire.status import Change


def with_values(change: Change, old: AppRecord, spec: AppSpec, project: str | None) -> Change:
    before = old.spec.model_dump(mode="json") | {"project": old.project}
    after = spec.model_dump(mode="json") | {"project": project}
    return change.model_copy(update={"values": {f: (before[f], after[f]) for f in change.fields}})


def changed_files(
    old: Sequence[Entry], new: Sequence[Entry]
) -> dict[str, Literal["added", "changed", "removed"]]:
    before, after = ({entry.path: entry for entry in entries} for entries in (old, new))
    return {
        path.encode(errors="backslashreplace").decode(): (
            "added" if path not in before else "changed" if path in after else "removed"
        )
        for path in sorted(before.keys() | after.keys())
        if before.get(path) != after.get(path)
    }
