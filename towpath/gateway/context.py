"""What all the requests of one worker share."""

from pathlib import Path

from towpath.gateway import files
from towpath.gateway.counting.accounts import Accounts
from towpath.gateway.counting.request_log import RequestLog
from towpath.gateway.destinations.turns import Turns
from towpath.gateway.providers.connections import Providers
from towpath.gateway.spool import SpoolSpace
from towpath.gateway.upstream import Pool


class Context:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.config = files.WatchedFile(directory / files.CONFIG, files.Config)
        self.pool = Pool(str(directory / self.config.current().return_socket))
        self.space = SpoolSpace(directory)
        self.accounts = Accounts(directory)
        self.providers, self.turns = Providers(), Turns()
        self.request_log = RequestLog(directory / files.REQUEST_LOG)
