"""Talks ACME to a CA. These calls block, and this module is imported only for the first order."""

import textwrap
from datetime import datetime, timedelta
from typing import NamedTuple

from acme import challenges, client, crypto_util, errors, messages
from cryptography import x509
from josepy import b64, jwa, jwk
from josepy.errors import Error as JoseError

from towpath.config.settings import ControllerSettings
from towpath.controller.security.authority import key_pem, new_key
from towpath.controller.state.records import AcmeAccount

ORDER_TIMEOUT_S = 90
_CALL_TIMEOUT_S = 20


class OrderFailed(Exception):
    pass


class Issued(NamedTuple):
    pem: str
    renew_at: float
    ends_at: float


def new_account() -> AcmeAccount:
    """Only the key is made here. The first order registers it."""
    pem = key_pem(new_key())
    thumbprint = b64.b64encode(jwk.JWK.load(pem.encode()).thumbprint()).decode()
    return AcmeAccount(key=pem, thumbprint=thumbprint)


def order(settings: ControllerSettings, account: AcmeAccount, host: str) -> Issued:
    key = key_pem(new_key())
    try:
        chain = _chain(settings, jwk.JWK.load(account.key.encode()), key, host)
        leaf = x509.load_pem_x509_certificate(chain.encode())
    except errors.ValidationError as error:
        checks = (check for failed in error.failed_authzrs for check in failed.body.challenges)
        detail = next((check.error.detail for check in checks if check.error), "no reason given")
        detail = textwrap.shorten(str(detail), 200)  # It may quote the page that the CA got.
        raise OrderFailed(
            f"the CA's check failed ({detail}); point the host at the nodes, and open their port 80"
        ) from error
    except messages.Error as error:
        raise OrderFailed(f"the CA refused ({error.detail or error.description})") from error
    except errors.TimeoutError as error:
        raise OrderFailed(f"the CA did not finish in {ORDER_TIMEOUT_S}s") from error
    except (errors.Error, JoseError, OSError, ValueError) as error:
        raise OrderFailed(
            f"the CA could not be used ({error}); check --acme-directory and this machine's network"
        ) from error
    begins_at, ends_at = leaf.not_valid_before_utc.timestamp(), leaf.not_valid_after_utc.timestamp()
    return Issued(f"{chain.strip()}\n{key}", ends_at - (ends_at - begins_at) / 3, ends_at)


def _chain(settings: ControllerSettings, account_key: jwk.JWK, key: str, host: str) -> str:
    network = client.ClientNetwork(
        account_key, alg=jwa.ES256, user_agent="towpath", timeout=_CALL_TIMEOUT_S
    )
    if settings.acme_ca_file:
        network.verify_ssl = str(settings.acme_ca_file)  # type: ignore[assignment]  # For requests.
    ca = client.ClientV2(client.ClientV2.get_directory(settings.acme_directory, network), network)
    try:
        ca.new_account(
            messages.NewRegistration.from_data(
                email=settings.acme_email, terms_of_service_agreed=True
            )
        )
    except errors.ConflictError as known:
        body = messages.Registration()
        network.account = messages.RegistrationResource(uri=known.location, body=body)
    ordered = ca.new_order(crypto_util.make_csr(key.encode(), [host]))
    for authorization in ordered.authorizations:
        for check in authorization.body.challenges:
            is_open = authorization.body.status == check.status == messages.STATUS_PENDING
            if is_open and isinstance(check.chall, challenges.HTTP01):
                ca.answer_challenge(check, check.response(account_key))
    deadline = datetime.now() + timedelta(seconds=ORDER_TIMEOUT_S)
    return str(ca.poll_and_finalize(ordered, deadline).fullchain_pem)
