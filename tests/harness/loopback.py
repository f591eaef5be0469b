"""A block of loopback addresses that no other test on this machine has."""

import errno
import random
import socket


class Loopback:
    """127.A.B.0/24, claimed by an abstract socket that the kernel frees with this process."""

    def __init__(self):
        self._claim = socket.socket(socket.AF_UNIX)
        choose = random.SystemRandom().randrange  # A test's seed must not decide this.
        while True:
            self.prefix = f"127.{choose(16, 250)}.{choose(256)}"
            try:
                self._claim.bind(f"\0towpath-tests-{self.prefix}")
                return
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise

    def ip(self, number: int) -> str:
        return f"{self.prefix}.{number}"

    def close(self) -> None:
        self._claim.close()
