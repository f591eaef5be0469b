"""What the client raises. Each message is one sentence, with cause and remedy."""

from towpath.system.errors import ExplainedError


class TowpathError(ExplainedError):
    """The base of every error of the client."""


class ConfigError(TowpathError):
    """The arguments and the environment name no usable cluster."""


class Unreachable(TowpathError):
    """Nothing answered, and nothing was done: it is safe to try again."""


class ReplyLost(TowpathError):
    """A request was sent and no reply came, so it may or may not have run."""


class ApiError(TowpathError):
    """A request was refused."""

    def __init__(self, message: str, status: int, field: str | None = None) -> None:
        super().__init__(message, status, field)
        self.status = status
        """The HTTP status."""
        self.field = field
        """The field at fault, dotted from the root of the request's body."""

    def __str__(self) -> str:
        return str(self.args[0])


class NoReplica(TowpathError):
    """No replica could be chosen before the deadline."""


class SelectionError(TowpathError):
    """A selection is spent, released, expired or malformed. The request reached no replica."""
