"""JSON Merge Patch (RFC 7396) between objects. No argument is ever changed.

In a patch, null means "delete", so a patch cannot carry a member whose value is null. Such a
member therefore counts as absent. Arrays are replaced whole, and keep their nulls.
"""

from collections.abc import Mapping
from typing import Any

Document = dict[str, Any]


def diff(old: Mapping[str, Any], new: Mapping[str, Any]) -> Document:
    """The smallest patch that turns `old` into `new`; empty if they are the same."""
    patch = diff_members(old, new)
    for name in old:
        if name not in new:
            patch[name] = None
    return patch


def diff_members(old: Mapping[str, Any], members: Mapping[str, Any]) -> Document:
    """The smallest patch that replaces these members of `old`, and leaves its others alone."""
    patch: Document = {}
    for name, after in members.items():
        before = old.get(name)
        if before is after:
            continue
        if not isinstance(after, dict):
            if not _same(before, after):
                patch[name] = after
        elif not isinstance(before, dict):
            patch[name] = _without_nulls(after)
        elif inner := diff(before, after):
            patch[name] = inner
    return patch


def apply(document: Mapping[str, Any], patch: Mapping[str, Any]) -> Document:
    """The patched document. It shares with `document` every part that the patch leaves alone."""
    result = dict(document)
    for name, change in patch.items():
        if change is None:
            result.pop(name, None)
        elif isinstance(change, dict):
            before = result.get(name)
            result[name] = (
                apply(before, change) if isinstance(before, dict) else _without_nulls(change)
            )
        else:
            result[name] = change
    return result


def _without_nulls(document: Document) -> Document:
    """Drop null members. An object without any is not copied, so `diff` skips it by identity."""
    kept = document
    for name, value in document.items():
        if value is None:
            kept = dict(kept) if kept is document else kept
            del kept[name]
        elif isinstance(value, dict) and (inner := _without_nulls(value)) is not value:
            kept = dict(kept) if kept is document else kept
            kept[name] = inner
    return kept


def _same(left: Any, right: Any) -> bool:
    """Equal as JSON, in which true is not 1."""
    if left != right:
        return False
    if isinstance(left, list):
        return all(map(_same, left, right))
    if isinstance(left, dict):
        return all(_same(value, right[name]) for name, value in left.items())
    return isinstance(left, bool) == isinstance(right, bool)
