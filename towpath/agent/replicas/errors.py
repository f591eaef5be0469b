"""The error that keeps a replica from starting."""

from towpath.wire.report import Failure


class CannotStart(Exception):
    """`cause` follows the words "the replica", and is for anyone, so it has no path.

    `detail` is for an admin, and has the remedy.
    """

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.failure = Failure(cause=cause, output=detail)
