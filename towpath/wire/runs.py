"""Runs: commands that are started at most once, and go to their end."""

from typing import Literal

from pydantic import ConfigDict, Field

from towpath.wire.base import Wire

RunState = Literal["RUNNING", "SUCCEEDED", "FAILED", "TIMED_OUT", "LOST", "SKIPPED"]
Purpose = Literal["schedule", "request", "command", "pre_deploy"]
"""A job runs by its schedule or at a request. `towpath run APP -- COMMAND` is a command."""
POLL_S = 5.0
"""The longest wait for a command's output."""
LOST_AFTER_S = 3 * POLL_S
"""After this long without its client, the node ends a command."""


class Run(Wire):
    id: str
    app: str
    revision: int
    purpose: Purpose
    state: RunState = "RUNNING"
    node: str | None = None
    """None while it waits for its code or for room."""
    exit_code: int | None = None
    created_at: float
    started_at: float | None = None
    ended_at: float | None = None
    by: str | None = None
    command: list[str] | None = None
    """Only admins see it."""
    message: str = ""

    @property
    def has_failed(self) -> bool:
        return self.state in ("FAILED", "TIMED_OUT", "LOST")


class Runs(Wire):
    runs: list[Run]


class _WithBytes(Wire):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class Exchange(_WithBytes):
    """Input for a command, or a request for its output. Sending either again does no harm."""

    input: bytes = b""
    input_at: int = Field(0, ge=0)
    """How many bytes of input come before these."""
    input_ends: bool = False
    size: tuple[int, int] | None = None
    """The rows and columns of its terminal."""
    read: int | None = None
    """The number of the piece of output to wait for, from 0."""


class Exchanged(_WithBytes):
    input_at: int = 0
    """How many bytes of input the command has taken."""
    stdout: bytes = b""
    stderr: bytes = b""
    ended: bool = False
