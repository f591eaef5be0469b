"""`towpath dashboard`, with a controller on another machine."""

import re

from playwright.sync_api import expect

from tests.harness import web
from tests.harness.apps import http_app
from tests.harness.browser import keyed, launched


def test_the_page_opens_signed_in_and_the_token_stays_in_the_command(cluster, network):
    cluster.start()
    cluster.deploy("chat", http_app())
    opened = cluster.directory / "opened"
    command = cluster.spawn_cli("dashboard", env={"BROWSER": f"sh -c 'echo %s > {opened}'"})
    link = cluster.wait(lambda: opened.read_text().strip(), "a browser to be called")
    with launched() as browser:  # It must start in this network.
        page = browser.new_page()
        page.goto(link)
        expect(keyed(page, "chat")).to_contain_text(re.compile("running", re.IGNORECASE))
        stored = page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    assert cluster.token not in link + command.log + stored
    assert web.request("GET", link).status == 401
    assert web.request("GET", f"{link.partition('/open')[0]}/v1/status").status == 401
