"""The file by which commands find a `towpath up` of the same user on this machine."""

import os
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from towpath.client.errors import ConfigError
from towpath.system.files import state_home, write_private
from towpath.system.process import ProcessId
from towpath.wire.base import Wire


class Pointer(Wire):
    version: Literal[1]
    url: str
    token: str = Field(repr=False)
    ca_file: Path | None = None
    owner: ProcessId
    """After this process ends, another program may have the port and must not get the token."""


def pointer_path() -> Path:
    return state_home() / "local.json"


def write_pointer(url: str, token: str, ca_file: Path | None = None) -> None:
    """Name this process's cluster as the local one. May raise `OSError`."""
    owner = ProcessId.of(os.getpid())
    assert owner is not None
    ca_file = ca_file and ca_file.absolute()
    pointer = Pointer(version=1, url=url, token=token, ca_file=ca_file, owner=owner)
    state_home().mkdir(mode=0o700, parents=True, exist_ok=True)
    write_private(pointer_path(), pointer.model_dump_json().encode(), durable=False)


def read_pointer() -> Pointer | None:
    """None if there is none, or if the process that wrote it has ended."""
    path = pointer_path()
    try:
        pointer = Pointer.model_validate_json(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(
            f"Cannot read {path} ({error.strerror}); "
            "fix that, or set TOWPATH_CONTROLLER and TOWPATH_TOKEN."
        ) from error
    except ValidationError as error:
        raise ConfigError(
            f"{path} is damaged or from a newer Towpath; "
            "restart `towpath up`, or set TOWPATH_CONTROLLER and TOWPATH_TOKEN."
        ) from error
    return pointer if pointer.owner.alive else None


def remove_pointer() -> None:
    """Remove the file, unless a later `towpath up` has replaced it."""
    try:
        pointer = read_pointer()
    except ConfigError:
        return
    if pointer and pointer.owner.pid == os.getpid():
        pointer_path().unlink(missing_ok=True)
