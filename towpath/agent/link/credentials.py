"""Keeps the node's own token and certificate on disk, so that it serves with no controller."""

from pathlib import Path

import structlog
from pydantic import ValidationError

from towpath.system.errors import DaemonError
from towpath.system.files import write_private
from towpath.wire.base import Wire
from towpath.wire.security import Credentials

log = structlog.get_logger()

FORMAT = 1


class SavedCredentials(Wire):
    format: int
    node: str
    credentials: Credentials


def load(path: Path, node: str) -> Credentials | None:
    try:
        saved = SavedCredentials.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValidationError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged"
        raise DaemonError(
            f"Cannot use {path} ({cause}); remove it, and start the agent with an agent token."
        ) from None
    return saved.credentials if saved.node == node else None


def save(path: Path, node: str, credentials: Credentials) -> None:
    saved = SavedCredentials(format=FORMAT, node=node, credentials=credentials)
    try:
        write_private(path, saved.model_dump_json().encode())
    except OSError as error:  # The next agent then joins again.
        log.warning("credentials not saved", path=str(path), reason=error.strerror)
