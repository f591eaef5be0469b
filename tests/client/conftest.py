import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer


@pytest.fixture(autouse=True)
def no_cluster(monkeypatch, tmp_path):
    for name in ("TOWPATH_CONTROLLER", "TOWPATH_TOKEN", "TOWPATH_CA_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
async def serve():
    """Starts a server that gives every request to `answer`, and keeps them in `.seen`."""
    servers = []

    async def start(answer, **options):
        async def handle(request):
            server.seen.append((request, await request.read()))
            reply = await answer(request)
            return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)

        server = RawTestServer(handle)
        server.seen = []
        servers.append(server)
        await server.start_server(**options)
        server.base = str(server.make_url("")).rstrip("/")
        return server

    yield start
    for server in servers:
        await server.close()
