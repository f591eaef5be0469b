"""Connects to controllers, and lets a token leave only once the controller has been verified.

A client that has no CA yet asks the controller for it, over a connection that it cannot verify.
The answer has a MAC under the hash of the client's token, which only the real cluster knows.
"""

import asyncio
import hashlib
import hmac
import ssl
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from towpath.system.tls import CONTROLLER_NAME, is_loopback

TRUST_PATH = "/v1/trust"
TOKEN_ID_LENGTH = 12
_MAX_REPLY_BYTES = 2**14
_TIMEOUT = aiohttp.ClientTimeout(total=10, sock_connect=3)
_NOT_YET_VALID, _EXPIRED = 9, 10  # These are OpenSSL's codes.


def token_digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def ca_mac(digest: str, ca: str) -> str:
    return hmac.new(digest.encode(), ca.encode(), "sha256").hexdigest()


class Untrusted(aiohttp.ClientConnectionError):
    """Nothing was sent. The message has the cause and the remedy."""

    def __init__(self, url: URL, problem: str, status: int | None = None) -> None:
        super().__init__(f"The controller at {url.host_port_subcomponent} {problem}.")
        self.status = status
        """The status with which it refused to show its CA."""


class ControllerConnector(aiohttp.TCPConnector):
    """Uses TLS beyond loopback, whichever scheme a URL has. Raises `OSError` for a bad `ca_file`.

    A `ca_file` or a saved `ca` is never replaced by what a controller shows, unless `relearn`.
    """

    def __init__(
        self,
        urls: Sequence[str],
        token: str,
        ca_file: Path | None = None,
        ca: str | None = None,
        *,
        relearn: bool = False,
        other_ca_remedy: str = "",
    ) -> None:
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if ca_file:
            self._tls.load_verify_locations(ca_file)
        elif any(url.startswith("https") for url in urls):
            self._tls.load_default_certs()
        if ca:
            self._tls.load_verify_locations(cadata=ca)
        super().__init__(ssl=self._tls, limit=0)
        self._digest, self._has_ca = token_digest(token), bool(ca or ca_file)
        self._may_learn = not ca_file and (ca is None or relearn)
        self._remedy, self._saved_ca = "" if ca_file else other_ca_remedy, ca
        self._learning = asyncio.Lock()
        self._names: dict[URL, str | None] = {}

    async def connect(self, req: aiohttp.ClientRequest, *rest: Any, **more: Any) -> Connection:
        origin = req.url.origin()
        if origin.scheme == "http" and is_loopback(origin.host or ""):
            return await super().connect(req, *rest, **more)
        req.url = req.url.with_scheme("https").with_port(req.url.port)
        # None stands for the URL's own host, which a certificate from --api-cert names.
        names: list[str | None] = [None] if origin.scheme == "https" else []
        names += [CONTROLLER_NAME] if self._has_ca else []
        errors = []
        for name in sorted(names, key=lambda name: name != self._names.get(origin)):
            req.server_hostname = name
            try:
                connection = await super().connect(req, *rest, **more)
            except aiohttp.ClientConnectorCertificateError as error:
                errors.append(error.certificate_error)
            except aiohttp.ClientConnectorSSLError as error:
                raise _no_tls(origin) from error
            else:
                self._names[origin] = name
                return connection
        if await self._learn_ca(req.url.origin(), had_ca=CONTROLLER_NAME in names):
            req.url = req.url.with_scheme(origin.scheme).with_port(req.url.port)
            return await self.connect(req, *rest, **more)
        raise Untrusted(origin, self._explain(errors))

    async def _learn_ca(self, origin: URL, *, had_ca: bool) -> bool:
        """Return whether there is a CA now that the caller has not tried."""
        async with self._learning:
            if not self._may_learn:
                return self._has_ca and not had_ca
            self._tls.load_verify_locations(cadata=await _fetch_ca(origin, self._digest))
            self._has_ca, self._may_learn = True, False
            return True

    def _explain(self, errors: Sequence[Exception]) -> str:
        codes = {getattr(error, "verify_code", None) for error in errors}
        now = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
        if _NOT_YET_VALID in codes:
            return (
                f"has a certificate that is not yet valid at this machine's time, {now}; "
                "correct the clock, here or on the controller"
            )
        if _EXPIRED in codes:
            return (
                f"has a certificate that has expired by this machine's time, {now}; "
                "correct the clock, here or on the controller, or renew its --api-cert"
            )
        reason = getattr(errors[0], "verify_message", "")
        remedy = "set TOWPATH_CA_FILE to the CA that signed it, and use a name that it covers"
        if self._remedy and (self._saved_ca or CONTROLLER_NAME in self._names.values()):
            remedy = self._remedy
        return f"has a certificate that is not trusted ({reason}); {remedy}"


async def _fetch_ca(origin: URL, digest: str) -> str:
    url = origin.with_path(TRUST_PATH).with_query(id=digest[:TOKEN_ID_LENGTH])
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT) as session,
            session.get(url, ssl=False, allow_redirects=False) as reply,
        ):
            is_small = (reply.content_length or _MAX_REPLY_BYTES) < _MAX_REPLY_BYTES
            text = await reply.text(errors="replace") if is_small else ""
    except aiohttp.ClientConnectorSSLError as error:
        raise _no_tls(origin) from error
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Untrusted(origin, "did not show its CA; try again", 503) from error
    mac, _, ca = text.partition("\n")
    if reply.status == 200 and hmac.compare_digest(mac.encode(), ca_mac(digest, ca).encode()):
        return ca
    if reply.status in (401, 429):
        problem = (
            "does not know the token, which is wrong or another cluster's; check TOWPATH_TOKEN"
        )
        raise Untrusted(origin, problem, 401)
    if reply.status == 503:
        raise Untrusted(origin, "has no leader yet; try again in a moment", 503)
    problem = "is not trusted, so the token was not sent; check the URL, or set TOWPATH_CA_FILE"
    raise Untrusted(origin, problem)


def _no_tls(origin: URL) -> Untrusted:
    return Untrusted(origin, "does not speak TLS; check the URL, or upgrade that controller first")
