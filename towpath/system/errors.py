"""The error that ends a daemon."""


class DaemonError(Exception):
    """A daemon cannot start or go on. The message is one sentence, with cause and remedy."""
