"""The error that keeps a replica from starting."""

from towpath.wire.report import Failure


class CannotStart(Exception):
    """`cause` completes the words "the replica". Any reader may see it, so it has no file path.

    `detail` is shown only to admins, and includes the remedy.
    """

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.failure = Failure(cause=cause, output=detail, error_line=detail)
