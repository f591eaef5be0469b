"""One run of a command, from its start to its end."""

import os
import signal
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from towpath.agent.replicas.command import arguments
from towpath.agent.replicas.environment import working_directory
from towpath.agent.replicas.errors import CannotStart
from towpath.agent.replicas.process_tree import ProcessTree
from towpath.spec.run import RunSpec
from towpath.system.logfile import open_log
from towpath.system.process import ProcessId
from towpath.wire.report import Failure

_SHELL_CODES = {126: " (command cannot be run)", 127: " (command not found)"}


@dataclass(frozen=True)
class Run:
    process: ProcessId | None
    """None if the process had ended before the agent could identify it."""
    variables: dict[str, str] = field(repr=False)
    child: subprocess.Popen[bytes] | None = None
    """None if an earlier agent started it."""

    @classmethod
    def start(
        cls,
        command: str | list[str],
        spec: RunSpec,
        variables: dict[str, str],
        log: Path,
        tree: ProcessTree,
    ) -> "Run":
        """Start one of the spec's commands in its `cwd`, as a member of `tree`."""
        words, directory = arguments(command, variables), working_directory(spec)
        try:
            log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            output = open_log(log)
        except OSError as error:
            raise CannotStart(
                f"cannot open its log ({error.strerror})",
                f"Cannot open {log} ({error.strerror}); make room there or fix its permissions.",
            ) from error
        try:
            # asyncio would kill its subprocesses when the agent exits, so Popen is used.
            child = subprocess.Popen(
                words,
                cwd=directory,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            raise _refusal(error, words[0], directory) from error
        finally:
            os.close(output)
        tree.mark(child.pid)
        return cls(ProcessId.of(child.pid), variables, child)

    async def ended(self) -> Failure:
        if self.process:
            await self.process.exited()
        code = self.reap()
        if code is None:
            return Failure(cause="exited, with a code that only the agent that started it can see")
        if code >= 0:
            return exit_failure(code)
        names = {number.value: number.name for number in signal.Signals}
        name = names.get(-code, f"signal {-code}")
        return Failure(cause=f"was killed by {name}", exit_code=128 - code)

    def reap(self) -> int | None:
        return self.child.poll() if self.child else None


def exit_failure(code: int) -> Failure:
    return Failure(cause=f"exited with code {code}{_SHELL_CODES.get(code, '')}", exit_code=code)


def _refusal(error: OSError, program: str, directory: Path) -> CannotStart:
    if error.filename == directory:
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
