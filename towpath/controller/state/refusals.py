"""Why the controller refuses a command. `api/server.py` gives each reason its HTTP status."""


class Refusal(Exception):
    """A command cannot be carried out, and has changed nothing."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        """The path of the input that is at fault, such as `apps.web.route`."""


class Invalid(Refusal):
    """The input is wrong, whatever the state of the cluster."""


class NotFound(Refusal):
    """The command names something that does not exist."""


class Conflict(Refusal):
    """The command cannot be carried out in the cluster's present state."""


class TryAgain(Refusal):
    """The controller cannot answer now, and the same command may succeed later."""


class Unauthenticated(Refusal):
    """The caller has no valid token."""


class Forbidden(Refusal):
    """The caller's token lacks the role for this command."""


class TooLarge(Refusal):
    """The input is over a limit of size."""


class RateLimited(Refusal):
    """The caller has sent too many wrong tokens."""
