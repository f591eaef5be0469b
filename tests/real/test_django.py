"""examples/django, on Debian's PostgreSQL and Redis, shipped to three nodes."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.e2e.shipping.projects import listed
from tests.harness import web
from tests.harness.traffic.calls import Calls

ROOT = Path(__file__).parents[2]
MIGRATION = """
from django.db import migrations
class Migration(migrations.Migration):
    dependencies = [("shop", "0001_initial")]
    operations = [migrations.RunSQL("CREATE TABLE only_once (id int)")]
"""


@pytest.fixture
def databases(cluster):
    """The URLs of PostgreSQL and Redis. The first refuses to run as root."""
    ip, programs = cluster.new_address(), max(Path("/usr/lib/postgresql").glob("*/bin"))
    with tempfile.TemporaryDirectory() as data:
        user = []
        if os.geteuid() == 0:
            shutil.chown(data, "postgres")
            user = ["setpriv", "--reuid=postgres", "--regid=postgres", "--clear-groups"]
        initdb = [programs / "initdb", "--no-sync", "--auth=trust", "--username=shop", data]
        subprocess.run([*user, *initdb], cwd=data, check=True, capture_output=True)
        Path(data, "pg_hba.conf").write_text("host all all 127.0.0.0/8 trust\n")
        flags = ["-D", data, "-h", ip, "-p", "15432", "-k", data, "-F"]
        postgres = cluster.spawn("postgres", *user, programs / "postgres", *flags)
        flags = ["--bind", ip, "--port", "16379", "--protected-mode", "no", "--save", ""]
        redis = cluster.spawn("redis", "redis-server", *flags)
        cluster.wait(lambda: "ready to accept" in postgres.log and web.accepts(ip, 16379))
        yield f"postgresql://shop@{ip}:15432/postgres", f"redis://{ip}:16379"
        redis.stop()  # Both overwrite the variable by which the harness knows its processes.
        postgres.stop(signal.SIGQUIT)


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_it_is_shipped_changed_broken_and_undone_with_no_failed_request(cluster, databases):
    cluster.env |= {"UV_OFFLINE": "1", "UV_FIND_LINKS": str(ROOT / ".tools/django-wheels")}
    cluster.env |= {"UV_CACHE_DIR": str(cluster.directory / "uv"), "UV_PYTHON": sys.executable}
    cluster.env |= {"UV_NO_INDEX": "1", "UV_NO_CONFIG": "1", "no_proxy": "*"}
    cluster.env.pop("VIRTUAL_ENV", None)
    cluster.start(nodes=3)
    shop = shutil.copytree(ROOT / "examples/django", cluster.directory / "shop")
    dotenv = "DATABASE_URL={}\nREDIS_URL={}\nSECRET_KEY=for-a-test\n".format(*databases)
    cluster.cli("secret", "import", "-", input=dotenv)

    def change(path, old, new):
        text = (shop / path).read_text()
        assert old in text
        (shop / path).write_text(text.replace(old, new))

    def apply():
        command = cluster.spawn_cli("apply", shop / "apps.yaml", "--wait")
        return command.process.wait(300), command.log

    def order(item):
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        assert cluster.node.post("/orders", body=f"item={item}", headers=form).status == 200
        priced = {"item": item, "cents": 100 * len(item)}
        cluster.wait(lambda: priced in cluster.node.get("/orders").json["orders"], "the worker")

    def look(connection):
        reply = connection.request("GET", "/orders")
        assert reply.status == 200, reply
        return reply.json["shop"]

    change("apps.yaml", '"0 3 * * *"', '"* * * * *"')
    code, said = apply()
    assert code == 0 and "Applying shop.0001_initial... OK" in said, said
    order("rope")
    with Calls(cluster.urls, look, pause_s=0.2) as load:
        change("shop/urls.py", "Chandlery", "Boatyard")
        (shop / "shop/migrations/0002_once.py").write_text(MIGRATION)
        assert apply()[0] == 0
        assert {outcome.version for outcome in load.more()} == {"Boatyard"}
        change("shop/wsgi.py", "application =", "raise ValueError('broken')\napplication =")
        code, said = apply()
        assert code == 1 and "rolled back" in said, said
        cluster.cli("undo", "2", "--wait")
        assert {outcome.version for outcome in load.more()} == {"Chandlery"}
    load.assert_clean()
    assert {app["revision"] for app in cluster.status()["apps"].values()} == {1}
    assert [each["outcome"] for each in listed(cluster, "deployments")][1:3] == [
        "SUCCEEDED",
        "FAILED",
    ]

    order("anchor")
    count = "from shop.models import Order; print(Order.objects.count())"
    shell = [".venv/bin/python", "manage.py", "shell", "--verbosity=0"]
    assert cluster.cli("run", "web", "--", *shell, input=count).stdout == "2\n"
    cluster.wait(
        lambda: "| 1000 cents" in cluster.cli("logs", "report").stdout, timeout_s=120, interval_s=2
    )
    assert "prices" not in cluster.node.get("/-/routes").text
