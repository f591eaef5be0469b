"""Errors that a command shows to its user as they are."""


class ExplainedError(Exception):
    """The message is one sentence, with cause and remedy."""


class DaemonError(ExplainedError):
    """A daemon cannot start or go on."""
