"""What a node needs for TLS: its own credentials, and the certificates of users' hosts."""

from typing import Literal

from pydantic import Field

from towpath.wire.base import Wire

Encryption = Literal["off", "sent", "required"]
"""How far a cluster has come in using TLS toward its nodes. A new one begins at `required`.

An upgraded one sends plain HTTP until every node takes TLS. It then still takes plain HTTP, until
every node sends TLS.
"""
ACME_PATH = "/.well-known/acme-challenge/"


class Join(Wire):
    agent_id: str = Field(min_length=1, max_length=64)
    cluster: str | None = None
    """The cluster that the node belongs to, if it has joined one before."""


class Credentials(Wire):
    token: str = Field(repr=False)
    """It tells controllers which node is speaking, and renews even an expired certificate."""
    ca: str
    certificate: str = Field(repr=False)
    """The PEM of the node's certificate and its key."""
    renew_at: float


class Https(Wire):
    """The hosts of the apps that have `https`."""

    hosts: dict[str, str] = Field({}, repr=False)
    """The PEM of each one's chain and key, which is empty until a CA has issued it."""
    thumbprint: str = ""
    """The ACME account's. Every HTTP-01 answer is the challenge's token and this, so any proxy can
    give one without having heard of the order."""


class TlsReport(Wire):
    """What a node's proxy has applied."""

    peers: Literal["none", "takes", "sends"] = "none"
    """Whether the node takes TLS from other daemons, and whether it also sends it."""
    challenges: list[str] = []
    """The hosts for which it answers a CA's check."""
    issued: list[str] = []
    """The hosts whose certificate from that CA it serves."""
    own: dict[str, float] = {}
    """By each name in its `--tls-cert` files: when that certificate ends."""


class Ca(Wire):
    ca: str
