"""A project's directory on a laptop, with apps that run from it."""

import json
import shutil
import sys

from tests.harness.apps import SERVERS

PYTHON = f"{sys.executable} -I -S"
SERVER = {"command": f"{PYTHON} replica.py", "health": "/health", "min_healthy": "200ms"}
WORKER = {"kind": "worker", "command": "sh worker.sh", "min_healthy": "500ms"}


class Project:
    """Its servers answer with the text of the file `version`, and its workers log it."""

    def __init__(self, cluster, name="shop"):
        self.cluster, self.directory = cluster, cluster.directory / name
        self.directory.mkdir()
        shutil.copy(SERVERS / "replica.py", self.directory)
        self.write(version="1")
        self.write(**{"worker.sh": 'echo "working on $(cat version)"; exec sleep 600'})
        self.file = self.directory / "apps.json"

    def write(self, **files):
        for name, text in files.items():
            (self.directory / name).write_text(text)

    def define(self, project=None, **apps):
        for name, app in apps.items():
            if app.get("command") == SERVER["command"]:
                app = app | {"command": f"VERSION=$(cat version) {app['command']}"}
            apps[name] = {"source": ".", **app}
        self.file.write_text(json.dumps({"apps": apps} | ({"project": project} if project else {})))

    def apply(self, *flags, **options):
        return self.cluster.cli("apply", self.file, *flags, **options)

    def copies(self, node):
        return sorted(node.state_dir.glob("code/*/"))


def listed(cluster, *command):
    return json.loads(cluster.cli(*command, "--json").stdout)


def version(node, route="/web"):
    return node.get(route).json["version"]
