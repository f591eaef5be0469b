"""Small replies of the controller's API that the commands read."""

from towpath.spec.app import AppSpec
from towpath.wire.base import Wire
from towpath.wire.status import Finding, TokenInfo


class Done(Wire):
    pass


class Apps(Wire):
    apps: dict[str, AppSpec]


class Tokens(Wire):
    tokens: list[TokenInfo]


class Restored(Wire):
    cluster: str
    apps: int


class Findings(Wire):
    findings: list[Finding]
