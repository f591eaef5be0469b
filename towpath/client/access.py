"""Which cluster to talk to, and with what credentials."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from towpath.client.errors import ConfigError
from towpath.client.local import read_pointer
from towpath.client.login import read_login
from towpath.config.settings import controller_url
from towpath.system.trust import ControllerConnector

DEFAULT_URL = "http://127.0.0.1:7400"


@dataclass(frozen=True)
class Access:
    urls: list[str]
    token: str = field(repr=False)
    ca_file: Path | None
    ca: str | None = None
    """The CA that a login has saved."""

    def connector(self) -> ControllerConnector:
        remedy = "it is not the cluster that you logged in to, so run `towpath login` again"
        remedy = remedy if self.ca else ""
        try:
            return ControllerConnector(
                self.urls, self.token, self.ca_file, self.ca, other_ca_remedy=remedy
            )
        except OSError as error:
            raise ConfigError(
                f"Cannot load the CA file {self.ca_file} ({error.strerror}); "
                "give the path of a PEM certificate."
            ) from error


def find_access(
    controller: str | Sequence[str] | None, token: str | None, ca_file: str | Path | None
) -> Access:
    """Arguments come first, then the environment, then a local `towpath up`, then a login."""
    urls = _urls(controller or os.environ.get("TOWPATH_CONTROLLER", ""))
    token = (token or os.environ.get("TOWPATH_TOKEN", "")).strip()
    ca_file = ca_file or os.environ.get("TOWPATH_CA_FILE")
    local = None if urls and token else read_pointer()
    if local and urls in ([], [local.url]):
        urls, token, ca_file = [local.url], token or local.token, ca_file or local.ca_file
    ca = None
    login = None if (urls and token) or (local and urls == [local.url]) else read_login()
    # A token with no URL is for this machine's controller, as it is where nobody has logged in.
    if login and (set(urls) <= set(login.urls) if urls else not token):
        urls, token, ca_file = urls or login.urls, login.token, ca_file or login.ca_file
        ca = login.ca
    if not token and urls:
        raise ConfigError(f"There is no token for {', '.join(urls)}; set TOWPATH_TOKEN.")
    if not token:
        raise ConfigError(
            "No cluster was found; start one with `towpath up`, run `towpath login URL`, "
            "or set TOWPATH_CONTROLLER and TOWPATH_TOKEN."
        )
    if not re.fullmatch(r"[ -~]+", token):
        raise ConfigError("The token has characters that no token has; check TOWPATH_TOKEN.")
    return Access(urls or [DEFAULT_URL], token, Path(ca_file) if ca_file else None, ca)


def _urls(controller: str | Sequence[str]) -> list[str]:
    texts = [controller] if isinstance(controller, str) else controller
    return [_url(part) for text in texts for part in text.split(",") if part.strip()]


def _url(text: str) -> str:
    try:
        return controller_url(text)
    except ValueError as error:
        raise ConfigError(f"{error}.") from None
