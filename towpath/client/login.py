"""The cluster that `towpath login` has saved for this user."""

from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationError

from towpath.client.errors import ConfigError
from towpath.system.files import state_home, write_private
from towpath.wire.base import Wire


class Login(Wire):
    version: Literal[1]
    urls: list[str] = Field(min_length=1)
    token: str = Field(repr=False)
    ca: str
    ca_file: Path | None = None
    nodes_url: str | None = None
    """Where nodes reach the controller, if `towpath setup` has found that out."""


def login_path() -> Path:
    return state_home() / "login.json"


def save_login(login: Login) -> None:
    try:
        state_home().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(login_path(), login.model_dump_json().encode())
    except OSError as error:
        raise ConfigError(f"Cannot write {login_path()} ({error.strerror}); fix that.") from error


def read_login() -> Login | None:
    try:
        return Login.model_validate_json(login_path().read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValidationError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is damaged, or too new"
        raise ConfigError(f"Cannot use {login_path()} ({cause}); run `towpath login`.") from None
