"""etcd's v3 JSON gateway: several members, TLS and login.

The gateway omits false and zero fields, writes 64-bit integers as text, and bytes as base64.
"""

import asyncio
import json
import ssl
from base64 import b64encode
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

import aiohttp

from towpath.config.settings import ControllerSettings
from towpath.config.units import join_address, split_address
from towpath.controller.store.base import StoreError

Json = dict[str, Any]

DEFAULT_PREFIX = "towpath"
RETRY_PAUSE_S = 0.2
LOGIN_TIMEOUT_S = 5

# gRPC's status codes.
_INVALID_ARGUMENT, _PERMISSION_DENIED, _UNAUTHENTICATED = 3, 7, 16
_FAILURES = (aiohttp.ClientError, OSError)  # TimeoutError is an OSError.


class Unavailable(Exception):
    """No member carried the request out, as far as is known. Trying again may work."""


class Refused(StoreError):
    """etcd understood the request, and will refuse it until an operator changes something."""


class Full(Refused):
    """etcd is over its quota. It may have applied the write that took it there."""


class _MemberError(Exception):
    def __init__(self, code: object, message: str) -> None:
        super().__init__(message.removeprefix("etcdserver: "))
        self.code = code

    @property
    def needs_login(self) -> bool:
        stale = "revision of auth store is old" in str(self)
        return stale or self.code == _UNAUTHENTICATED


def encode(data: str | bytes) -> str:
    return b64encode(data.encode() if isinstance(data, str) else data).decode()


def parse_store(store: str) -> tuple[list[str], str]:
    """The members' addresses and the key prefix of `etcd://HOST:PORT[,HOST:PORT][/PREFIX]`."""
    if "@" in store:
        raise StoreError("--store takes no login; give --etcd-user and TOWPATH_ETCD_PASSWORD.")
    members, _, prefix = store.replace("etcd://", "").partition("/")
    try:
        addresses = [join_address(*split_address(member)) for member in members.split(",")]
    except ValueError:
        raise StoreError(
            f"{store!r} is not an etcd store; write it like etcd://10.0.0.1:2379,10.0.0.2:2379."
        ) from None
    return addresses, f"/{prefix.strip('/') or DEFAULT_PREFIX}/"


def _tls_context(settings: ControllerSettings) -> ssl.SSLContext | None:
    if settings.etcd_key and not settings.etcd_cert:
        raise StoreError("--etcd-key is given without its certificate; add --etcd-cert.")
    if not settings.etcd_ca_file and not settings.etcd_cert:
        return None
    reading = f"--etcd-ca-file {settings.etcd_ca_file}"
    try:
        context = ssl.create_default_context(cafile=settings.etcd_ca_file)
        if settings.etcd_cert:
            reading = f"--etcd-cert {settings.etcd_cert} with its key"
            context.load_cert_chain(settings.etcd_cert, settings.etcd_key, password="")
    except OSError as error:
        raise StoreError(
            f"Cannot load {reading} ({error.strerror}); give readable, unencrypted PEM files."
        ) from error
    return context


class EtcdClient:
    def __init__(self, addresses: list[str], settings: ControllerSettings) -> None:
        if bool(settings.etcd_user) != bool(settings.etcd_password):
            raise StoreError("A login to etcd needs both --etcd-user and TOWPATH_ETCD_PASSWORD.")
        tls = _tls_context(settings)
        self._scheme = "https" if tls else "http"
        self._addresses = addresses
        self._user, self._password = settings.etcd_user, settings.etcd_password
        self._token: str | None = None if self._user else ""
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls or True),
            # Without quorum, a member then says so at once instead of waiting.
            headers={"Grpc-Metadata-Hasleader": "true"},
        )

    async def call(self, path: str, body: Json, timeout_s: float) -> Json:
        """Try each member in turn for `timeout_s`. A request may thus be carried out twice."""
        failures: dict[str, Exception] = {}
        for address in list(self._addresses):
            try:
                return await self._call_member(address, path, body, timeout_s)
            except (_MemberError, *_FAILURES) as error:
                self._raise_if_final(error)
                failures[address] = error
                self._addresses.sort(key=address.__eq__)
        causes = "; ".join(f"{at}: {_cause(error)}" for at, error in sorted(failures.items()))
        if all(
            isinstance(error, aiohttp.ClientConnectorCertificateError)
            for error in failures.values()
        ):
            raise Refused(
                f"etcd's certificate is not trusted ({causes}); check --etcd-ca-file, "
                "and that the certificate names the host in --store."
            )
        raise Unavailable(
            f"etcd is unavailable ({causes}); check --store and its TLS settings, "
            "and that most of etcd's members are running."
        )

    async def wait_for_change(self, key: str, since: Json, timeout_s: float) -> None:
        """Wait until the key changes after the read whose reply is `since`.

        This also returns on a failure and on the timeout, so the caller must read the key again.
        """
        revision = int(since["header"]["revision"]) + 1
        body = {"create_request": {"key": encode(key), "start_revision": revision}}
        with suppress(ValueError, *_FAILURES):
            async with self._post(self._addresses[0], "watch", body, timeout_s) as response:
                async for line in response.content:
                    result = json.loads(line).get("result", {})
                    if "events" in result:
                        return
                    if result.get("canceled"):
                        break
        await asyncio.sleep(RETRY_PAUSE_S)

    async def close(self) -> None:
        await self._session.close()

    async def _call_member(self, address: str, path: str, body: Json, timeout_s: float) -> Json:
        if self._token is not None:
            try:
                return await self._exchange(address, path, body, timeout_s)
            except _MemberError as error:
                # An operator may turn logins on while this controller runs.
                anonymous = "user name is empty" in str(error)
                if not (self._user and (error.needs_login or anonymous)):
                    raise
        await self._log_in(address)
        return await self._exchange(address, path, body, timeout_s)

    async def _log_in(self, address: str) -> None:
        login = {"name": self._user, "password": self._password}
        try:
            reply = await self._exchange(address, "auth/authenticate", login, LOGIN_TIMEOUT_S)
            self._token = reply["token"]
        except _MemberError as error:
            if "authentication is not enabled" not in str(error):
                raise
            self._token = ""

    async def _exchange(self, address: str, path: str, body: Json, timeout_s: float) -> Json:
        async with self._post(address, path, body, timeout_s) as response:
            data = await response.read()
        reply = None
        with suppress(ValueError):
            reply = json.loads(data)
        if not isinstance(reply, dict):
            raise _MemberError(None, f"HTTP {response.status} {data[:120].strip()!r}")
        if isinstance(error := reply.get("error"), dict):  # From a streaming call.
            raise _MemberError(error.get("grpc_code", error.get("code")), str(error.get("message")))
        result: Json = reply.get("result", reply)
        if response.status != 200 or "header" not in result:
            raise _MemberError(reply.get("code"), str(reply.get("message", "not etcd's answer")))
        return result

    def _post(
        self, address: str, path: str, body: Json, timeout_s: float
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        sends_token = self._token and path != "auth/authenticate"
        return self._session.post(
            f"{self._scheme}://{address}/v3/{path}",
            json=body,
            headers={"Authorization": self._token or ""} if sends_token else {},
            timeout=aiohttp.ClientTimeout(total=timeout_s, ceil_threshold=float("inf")),
            allow_redirects=False,
        )

    def _raise_if_final(self, error: Exception) -> None:
        if not isinstance(error, _MemberError) or error.needs_login:
            return
        if "database space exceeded" in str(error):
            raise Full(
                "etcd is full (database space exceeded); compact and defragment it, "
                "then run `etcdctl alarm disarm`."
            )
        if "too large" in str(error) or "larger than max" in str(error):
            remedy = "raise its --max-request-bytes to 512 KiB or more"
        elif "CommonName of client" in str(error):
            # With logins on, the gateway turns such a certificate away.
            remedy = "give --etcd-cert a certificate with no common name, and log in by --etcd-user"
        elif error.code == _PERMISSION_DENIED:
            remedy = "give --etcd-user a role that may read and write the store's prefix"
        elif error.code == _INVALID_ARGUMENT:
            remedy = "check --etcd-user and TOWPATH_ETCD_PASSWORD"
        else:
            return
        raise Refused(f"etcd refused a request ({error}); {remedy}.")


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return str(getattr(error.certificate_error, "verify_message", error))
    if isinstance(error, aiohttp.ClientConnectorError):
        refused = isinstance(error.os_error, ConnectionRefusedError)
        return "connection refused" if refused else str(error.os_error)
    return str(error)
