"""A redirect that lost its stripped prefix gets it back."""

import pytest

from tests.haproxy.rig import route
from tests.harness.redirects import EXPECTED, HOST, redirect_as_asked


async def redirected(node, location, path="/docs/x", **headers):
    headers = {"host": HOST, "x-location": location} | headers
    return (await node.fetch(path, headers=headers, allow_redirects=False)).headers["location"]


@pytest.mark.parametrize("limited", [False, True], ids=["plain", "limited"])
async def test_the_prefix_is_restored_unless_the_redirect_leads_to_a_route(node, a, limited):
    a.answer = redirect_as_asked
    limit = {"max_ongoing_requests": 1, "home": node.peer} if limited else {}
    await node.serve(route("docs", [a], **limit))
    await node.serve(route("login", [a]), route("shop", [a], hosts=["site.test"]))
    assert {sent: await redirected(node, sent) for sent in EXPECTED} == EXPECTED
    assert await redirected(node, "/shop/cart", host="other.test") == "/docs/shop/cart"


async def test_only_redirects_of_apps_that_strip_are_changed(node, a):
    a.answer = redirect_as_asked
    await node.serve(route("docs", [a]), route("whole", [a], strip_prefix=False))
    assert await redirected(node, "/new", **{"x-status": "307"}) == "/docs/new"
    assert await redirected(node, "/new", **{"x-status": "200"}) == "/new"
    assert await redirected(node, "/new", "/whole/x") == "/new"


async def test_a_prefix_that_a_trusted_proxy_stripped_is_recognised(new_node, a):
    node, a.answer = new_node({"trusted_proxies": ["127.0.0.0/8"]}), redirect_as_asked
    await node.serve(route("docs", [a]))
    outer = {"x-forwarded-prefix": "/outer"}
    assert await redirected(node, "/outer/docs/guide/", **outer) == "/outer/docs/guide/"
    assert await redirected(node, "/guide/", **outer) == "/docs/guide/"
