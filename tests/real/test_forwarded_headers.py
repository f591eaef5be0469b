"""What uvicorn and gunicorn make of the headers that a proxy sets, with no setting."""

import ssl
import sys

import trustme

from tests.harness import web
from tests.harness.cluster import Cluster

SERVICE = """
def wsgi(environ, start_response):
    start_response("200 OK", [])
    seen = (environ[name] for name in ("wsgi.url_scheme", "HTTP_X_FORWARDED_FOR", "SCRIPT_NAME"))
    return [" ".join(seen).strip().encode()]

async def asgi(scope, receive, send):
    await send({"type": "http.response.start", "status": 200})
    seen = f"{scope['scheme']} {scope['client'][0]}"
    await send({"type": "http.response.body", "body": seen.encode()})
"""
MODEL_SERVER = """
from fastapi import FastAPI
from fastapi.middleware.trustedhost import TrustedHostMiddleware

app = FastAPI()
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost"])
app.get("/health")(lambda: {})
app.post("/v1/embeddings")(lambda: {})
app.post("/rerank")(lambda: {})
"""
COMMANDS = {
    "uvicorn": ["uvicorn", "service:asgi", "--host", "$HOST", "--port", "$PORT"],
    "gunicorn": ["gunicorn", "service:wsgi", "--bind", "$HOST:$PORT"],
}
FORGED = {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Proto": "ws", "SCRIPT_NAME": "/forged"}


def test_servers_see_the_clients_scheme_and_address_and_nothing_forged(network, tmp_path):
    (tmp_path / "service.py").write_text(SERVICE)
    authority, pem, tls = trustme.CA(), tmp_path / "site.pem", ssl.create_default_context()
    authority.issue_cert("site.test").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.configure_trust(tls)
    tls.check_hostname = False
    common = {"cwd": str(tmp_path), "env": {"HOME": str(tmp_path)}}
    with Cluster(network=network) as cluster:
        node = cluster.start(agent={"tls_cert": [pem]}).node
        cluster.apply(
            {
                name: {"command": [sys.executable, "-m", *rest]} | common
                for name, rest in COMMANDS.items()
            }
        )
        for name in COMMANDS:
            for scheme, port in (("https", 8443), ("http", 8000)):
                url = f"{scheme}://{node.address}:{port}/{name}/x"
                reply = web.request("GET", url, tls=tls, headers=FORGED)
                assert reply.text == f"{scheme} {network.hub.address}", name


def test_a_model_server_is_checked_as_localhost_and_redirects_to_the_clients_host(single, tmp_path):
    (tmp_path / "service.py").write_text(MODEL_SERVER)
    command = [sys.executable, "-m", "uvicorn", "service:app", "--host", "$HOST", "--port", "$PORT"]
    fields = {"models": ["m"], "route": "/own", "health": "/health", "min_healthy": "200ms"}
    single.deploy("model", {"command": command, "cwd": str(tmp_path), **fields})

    for path in ("/v1/embeddings", "/own/rerank"):
        reply = single.node.post(f"{path}/", json={"model": "m"}, headers={"Host": "llm.test:8000"})
        assert (reply.status, reply.headers["location"]) == (307, f"http://llm.test:8000{path}")
