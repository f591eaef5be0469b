"""TLS on the public listeners."""

import asyncio
import ssl

import pytest
import trustme

from tests.haproxy.rig import is_haproxy_2_6, route
from towpath.wire.proxy import ProxyError


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def trust(authority):
    context = ssl.create_default_context()
    authority.configure_trust(context)
    return context


def issue(authority, *names):
    return authority.issue_cert(*names).private_key_and_cert_chain_pem.bytes()


async def shown(node, trust, name):
    """The names in the certificate that a client asking for this one gets, and the protocol."""
    _, writer = await asyncio.open_connection(node.ip, 18443, ssl=trust, server_hostname=name)
    connection = writer.get_extra_info("ssl_object")
    found = [value for _, value in connection.getpeercert()["subjectAltName"]]
    protocol = connection.selected_alpn_protocol()
    writer.transport.abort()
    return found, protocol


async def test_certificates_are_chosen_by_name_and_http2_is_offered_after_2_6(
    new_node, tmp_path, authority, trust, a
):
    paths = [tmp_path / "one #1.pem", tmp_path / "two.pem"]
    for path, name in zip(paths, ("one.test", "two.test"), strict=True):
        path.write_bytes(issue(authority, name))
    node = new_node(tls_cert=paths)
    await node.serve(route("app", [a]))
    secure = {"base": f"https://{node.ip}:18443", "ssl": trust, "server_hostname": "two.test"}
    for _ in range(2):  # The second time, an old worker hands the request over.
        assert (await node.echo("/app", **secure))["headers"]["x-forwarded-proto"] == "https"
        await node.proxy.reload("test")
    trust.set_alpn_protocols(["h2", "http/1.1"])
    for name in ("one.test", "two.test"):
        assert await shown(node, trust, name) == ([name], "http/1.1" if is_haproxy_2_6() else "h2")


async def test_a_renewal_needs_no_reload_and_a_bad_one_is_refused(
    new_node, tmp_path, authority, trust
):
    path = tmp_path / "site.pem"
    path.write_bytes(issue(authority, "site.test"))
    node = new_node(tls_cert=[path])
    await node.serve()
    renewed = issue(authority, "site.test", "renewed.test")
    path.write_bytes(
        b"\xef\xbb\xbf# A comment\r\n" + renewed.replace(b"-\n-", b"-\n\n-").replace(b"\n", b"\r\n")
    )
    await node.proxy.maintain()
    assert (await shown(node, trust, "site.test"))[0] == ["site.test", "renewed.test"]
    assert (node.proxy.reloads, node.proxy.warning) == ({}, None)

    one, other = authority.issue_cert("site.test"), authority.issue_cert("site.test")
    mismatched = one.private_key_pem.bytes() + other.cert_chain_pems[0].bytes()
    for bad in (mismatched, b"", renewed[:-200], one.cert_chain_pems[0].bytes(), b"x" * 2**20):
        path.write_bytes(bad)
        await node.proxy.maintain()
        assert str(path) in node.proxy.warning
    await node.proxy.stop(kill=True)
    await node.serve()
    assert (await shown(node, trust, "site.test"))[0] == ["site.test", "renewed.test"]

    path.write_bytes(issue(authority, "site.test", *(f"{'n' * 50}{n}.test" for n in range(250))))
    await node.proxy.maintain()
    assert len((await shown(node, trust, "site.test"))[0]) == 251
    assert (node.proxy.reloads, node.proxy.warning) == ({"certificate": 1}, None)


async def test_a_missing_certificate_is_named_before_the_start(new_node, tmp_path):
    with pytest.raises(ProxyError, match=r"absent\.pem \(No such file"):
        new_node(tls_cert=[tmp_path / "absent.pem"]).proxy.preflight()
