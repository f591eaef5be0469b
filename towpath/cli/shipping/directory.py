"""Which files of a directory are sent: what git would add, less `.towpathignore`."""

import os
import stat
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from towpath.config.text import to_text
from towpath.wire import sources
from towpath.wire.sources import BadSource, Entry

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

IGNORE_FILE = ".towpathignore"
_BACKUP_START = b'{"towpath_backup":'

Rules = list[tuple[str, "GitIgnoreSpec"]]
"""Patterns, each with the folder that they start from. The first that matches decides."""


@dataclass(frozen=True)
class Source:
    directory: Path
    name: str
    entries: list[Entry]
    listing: dict[str, bytes]
    """The root and the pages. The other blobs are read again if they have to be sent."""
    places: dict[str, tuple[str, int, int]]
    """The file, offset and size of each of those."""

    def size_of(self, digest: str) -> int:
        return len(self.listing[digest]) if digest in self.listing else self.places[digest][2]

    def blob(self, digest: str) -> bytes:
        if digest in self.listing:
            return self.listing[digest]
        path, offset, size = self.places[digest]
        with suppress(OSError), (self.directory / path).open("rb") as file:
            if sources.digest(blob := os.pread(file.fileno(), size, offset)) == digest:
                return blob
        raise BadSource(f"changed while it was being sent, in {path}; try again")


def git(directory: Path, *arguments: str) -> str | None:
    """What git prints, or None if there is no git, no repository or no such thing."""
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "--no-optional-locks", "-C", str(directory), *arguments]
        return os.fsdecode(subprocess.run(command, capture_output=True, check=True).stdout)
    return None


def read_source(directory: Path, app_file: Path, max_size: int) -> Source:
    try:
        directory = directory.resolve(strict=True)
        files = _files(directory, os.path.relpath(app_file.resolve(), directory))
        sources.check_limits({path: facts.st_size for path, facts in files.items()}, max_size)
        places: dict[str, tuple[str, int, int]] = {}
        entries = [_entry(directory, path, facts, places) for path, facts in sorted(files.items())]
    except OSError as error:
        raise BadSource(f"cannot be read, at {error.filename} ({error.strerror})") from None
    sources.check_entries(entries)
    name, listing = sources.listing(entries)
    return Source(directory, name, entries, listing, places)


def _files(directory: Path, app_file: str) -> dict[str, os.stat_result]:
    """One more than the limit is enough for the refusal."""
    ignored, files = _patterns(directory / IGNORE_FILE), {}
    for path in _candidates(directory, "", ignored):
        if path != app_file and not ignored.match_file(path):
            with suppress(FileNotFoundError, NotADirectoryError):  # Git still tracks it.
                facts = os.lstat(f"{directory}/{path}")
                if stat.S_ISREG(facts.st_mode) or stat.S_ISLNK(facts.st_mode):
                    files[path] = facts
        if len(files) > sources.MAX_FILES:
            break
    return files


def _candidates(top: Path, folder: str, ignored: "GitIgnoreSpec") -> Iterator[str]:
    """`folder` is empty or ends in a slash. It may be a repository of its own."""
    here = top / folder
    tracked = git(here, "ls-files", "-z")
    # A folder that git ignores, like a build's output, has been named on purpose.
    if tracked is None or (not tracked and git(here, "check-ignore", ".")):
        yield from _walk(top, folder, _rules_above(here), ignored)
        return
    others = (git(here, "ls-files", "-z", "--others", "--exclude-standard") or "").split("\0")
    for name in [*tracked.split("\0")[:-1], *(n for n in others[:-1] if not _holds_secrets(n))]:
        path = folder + name.removesuffix("/")
        if os.path.lexists(f"{top}/{path}/.git") and not (top / path).is_symlink():
            yield from _candidates(top, f"{path}/", ignored)
        else:
            yield path


def _rules_above(here: Path) -> Rules:
    """For a repository that git cannot read, as when it is not installed or another user's."""
    root = next((each for each in (here, *here.parents) if (each / ".git").exists()), None)
    if root is None:
        return []
    above = [each for each in here.parents if each.is_relative_to(root)]
    rules = [(f"{each}/", _patterns(each / ".gitignore")) for each in above]
    rules.append((f"{root}/", _patterns(root / ".git/info/exclude")))
    return [] if _is_ignored(f"{here}/", rules) else rules


def _is_ignored(path: str, rules: Rules) -> bool:
    verdicts = (spec.check_file(path.removeprefix(base)).include for base, spec in rules)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _walk(top: Path, folder: str, rules: Rules, ignored: "GitIgnoreSpec") -> Iterator[str]:
    """Apply the `.gitignore` files without git."""
    rules = [(f"{top}/{folder}", _patterns(top / folder / ".gitignore")), *rules]
    for entry in list(os.scandir(top / folder)):
        path = folder + entry.name + "/" * entry.is_dir(follow_symlinks=False)
        if entry.name == ".git" or _is_ignored(f"{top}/{path}", rules):
            continue
        if not path.endswith("/"):
            yield from () if _holds_secrets(path) else [path]
        elif not ignored.match_file(path):
            yield from _walk(top, path, rules, ignored)


def _holds_secrets(path: str) -> bool:
    return f"{path.rpartition('/')[2]}.".startswith(".env.")


def _patterns(path: Path) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # Most commands that load this module read no source.

    try:
        lines = to_text(path.read_bytes()).splitlines() if path.is_file() else []
        return GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise BadSource(f"has a {path.name} that cannot be read ({error}); correct it") from None


def _entry(
    directory: Path, path: str, facts: os.stat_result, places: dict[str, tuple[str, int, int]]
) -> Entry:
    if stat.S_ISLNK(facts.st_mode):
        return Entry(path, "link", 0, [os.readlink(f"{directory}/{path}")])  # noqa: PTH115
    digests, size = [], 0
    with open(f"{directory}/{path}", "rb") as file:  # noqa: PTH123 - pathlib is slow for thousands.
        while blob := file.read(sources.BLOB_BYTES):
            if not size and blob.startswith(_BACKUP_START):
                raise BadSource(
                    f"has the backup {path}, with all of a cluster's secrets; "
                    f"move it away, or list it in {IGNORE_FILE}"
                )
            digests.append(sources.digest(blob))
            places[digests[-1]] = path, size, len(blob)
            size += len(blob)
    return Entry(path, "program" if facts.st_mode & stat.S_IXUSR else "file", size, digests)
