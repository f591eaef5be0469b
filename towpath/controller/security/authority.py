"""Makes the cluster's CA, and signs the certificates of controllers and nodes with it."""

from collections.abc import Iterable
from datetime import UTC, datetime
from functools import lru_cache
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from towpath.controller.state.records import Authority
from towpath.wire.gateway import DAY_S

LIFETIME_S = 365 * DAY_S
RENEW_AFTER_S = 30 * DAY_S
"""A node thus serves for eleven months without a controller."""
_CA_LIFETIME_S = 100 * LIFETIME_S
_BACKDATED_S = DAY_S
"""Clocks may differ by this much."""


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key: ec.EllipticCurvePrivateKey) -> str:
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(*form, serialization.NoEncryption()).decode()


def new_authority(cluster: str, now: float) -> Authority:
    key = new_key()
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"Towpath cluster {cluster}")])
    usage = x509.KeyUsage(
        key_cert_sign=True,
        crl_sign=True,
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    certificate = (
        _draft(name, key, now, _CA_LIFETIME_S)
        .issuer_name(name)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
    )
    return Authority(certificate=_signed(certificate, key), key=key_pem(key))


def issue(authority: Authority, holder: str, id_: str, names: Iterable[str], now: float) -> str:
    """A certificate for a server and client, and its key. `names` are host names and IPs."""
    (ca, ca_key), key = _loaded(authority.certificate, authority.key), new_key()
    subject = {NameOID.ORGANIZATIONAL_UNIT_NAME: id_, NameOID.COMMON_NAME: holder}
    uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
    name = x509.Name([x509.NameAttribute(*attribute) for attribute in subject.items()])
    certificate = (
        _draft(name, key, now, LIFETIME_S)
        .issuer_name(ca.subject)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(list(map(_name, names))), critical=False)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        .add_extension(signer, critical=False)
    )
    return _signed(certificate, ca_key) + key_pem(key)


@lru_cache(maxsize=1)
def _loaded(certificate: str, key: str) -> tuple[x509.Certificate, ec.EllipticCurvePrivateKey]:
    private = serialization.load_pem_private_key(key.encode(), None)
    assert isinstance(private, ec.EllipticCurvePrivateKey)
    return x509.load_pem_x509_certificate(certificate.encode()), private


def _name(text: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(text))
    except ValueError:
        return x509.DNSName(text)


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, now: float, lifetime_s: float
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.fromtimestamp(now - _BACKDATED_S, UTC))
        .not_valid_after(datetime.fromtimestamp(now + lifetime_s, UTC))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _signed(draft: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey) -> str:
    return draft.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()
