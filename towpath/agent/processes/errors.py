"""The error that keeps a command from starting."""

from pathlib import Path

from towpath.wire.report import Failure


class CannotStart(Exception):
    """`cause` completes the words "the replica". Any reader may see it, so it has no file path.

    `detail` is shown only to admins, and includes the remedy.
    """

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.failure = Failure(cause=cause, output=detail, error_line=detail)


def why_not_started(error: OSError, program: str, directory: Path, log: Path) -> CannotStart:
    if error.filename and log.is_relative_to(error.filename) and error.filename != str(directory):
        return CannotStart(
            f"cannot open its log ({error.strerror})",
            f"Cannot open {log} ({error.strerror}); make room there or fix its permissions.",
        )
    if error.filename == str(directory):
        return CannotStart(
            f"cannot enter its cwd ({error.strerror})",
            f"Cannot enter {directory} ({error.strerror}); create it on this node or correct cwd.",
        )
    if isinstance(error, FileNotFoundError):
        return CannotStart(
            "cannot find its command",
            f"{program!r} or its interpreter was not found; install it on this node, "
            "or give its full path.",
        )
    return CannotStart(
        f"cannot run its command ({error.strerror})",
        f"Cannot run {program!r} ({error.strerror}); check that the agent's user can run it "
        "with these arguments and variables.",
    )
