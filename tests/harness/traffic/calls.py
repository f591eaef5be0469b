"""Steady traffic of any kind, for servers and paths that `Load`'s own requests do not fit."""

import time
from collections.abc import Callable

from tests.harness import web
from tests.harness.traffic.load import Load, Outcome, Urls


class Calls(Load):
    """Workers take turns at making each of `calls`, on kept connections and on fresh ones.

    A call sends one request on the connection that it is given, asserts that the reply is whole,
    and may return the version that answered. An outcome's `method` is the call's name.
    """

    def __init__(self, urls: Urls, *calls: Callable[[web.Connection], str | None], **options):
        self._calls = {call.__name__: call for call in calls}
        super().__init__(urls, methods=self._calls, **options)

    def _send(self, connection, url, method, fresh) -> Outcome:
        started, version, error = time.time(), None, None
        try:
            version = self._calls[method](connection)
        except Exception as failure:
            error = repr(failure)
            connection.close()
        seconds = time.time() - started
        return Outcome("", url, method, fresh, started, seconds, error=error, version=version)
