"""A user who is not root installs Towpath and runs the example, with no help from the checkout."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

import psutil
import pytest
from packaging.requirements import Requirement

from tests.harness import web

ROOT = Path(__file__).parents[3]
CONDA_PYTHON = ROOT / ".tools/conda-python/bin/python"
NOBODY = 65534
# The interpreter and the lent packages may be in root's home, so the user may read any file.
AS_NOBODY = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
AS_NOBODY += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
ORDINARY_USER = AS_NOBODY if os.geteuid() == 0 else []


@pytest.fixture
def home():
    """Not under `tmp_path`, which belongs to whoever runs the tests."""
    with tempfile.TemporaryDirectory(prefix="towpath-home-") as directory:
        yield Path(directory)


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel(directory):
    """By way of the source distribution, which must therefore be whole too."""
    run(sys.executable, "-m", "build", "--outdir", directory / "dist", ROOT, cwd=directory)
    (built,) = (directory / "dist").glob("*.whl")
    return built


def git_url(directory):
    """The working tree as one commit, so that uncommitted changes are tested too."""
    run("git", "init", "--quiet", "--bare", "towpath.git", cwd=directory)
    git = ["git", f"--git-dir={directory / 'towpath.git'}", f"--work-tree={ROOT}"]
    for setting in ("user.name=test", "user.email=test@localhost", "commit.gpgsign=false"):
        git += ["-c", setting]
    run(*git, "add", "--all", cwd=ROOT)
    run(*git, "commit", "--quiet", "--no-verify", "--message", "Working tree", cwd=ROOT)
    return f"git+file://{directory / 'towpath.git'}"


def lend(requirements, site, extras=()):
    """Link in these and what they need, and nothing else that the tests have installed.

    pip would spend minutes of a busy machine on finding the same releases again.
    """
    for needed in map(Requirement, requirements):
        if needed.marker and not any(needed.marker.evaluate({"extra": e}) for e in ("", *extras)):
            continue
        installed = metadata.distribution(needed.name)
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(installed.locate_file(top))
        lend(installed.requires or [], site, needed.extras)


@pytest.mark.parametrize(
    ("source", "interpreter"),
    [(wheel, sys.executable), (git_url, sys.executable), (wheel, CONDA_PYTHON)],
    ids=["wheel", "git", "conda"],
)
@pytest.mark.extended
def test_a_clean_install_serves_the_example(home, cluster, source, interpreter):
    as_user = [*ORDINARY_USER, "env", "--unset=XDG_STATE_HOME", "--unset=XDG_CACHE_HOME"]
    as_user += [f"HOME={home}", "PATH=/usr/local/bin:/usr/bin:/bin"]
    python, towpath = home / "venv/bin/python", home / "venv/bin/towpath"
    package = source(home)
    example = shutil.copytree(ROOT / "examples/hello", home / "hello")
    if ORDINARY_USER:
        run("chown", "--recursive", f"{NOBODY}:{NOBODY}", home, cwd=home)

    run(*as_user, interpreter, "-m", "venv", "--without-pip", "venv", cwd=home)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lend(project["dependencies"], next(home.glob("venv/lib/*/site-packages")))
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*as_user, *pip, "install", "--no-compile", package, cwd=home)
    found = run(*as_user, python, "-c", "import towpath.client as c; print(c.__file__)", cwd=home)
    assert Path(found.strip()).is_relative_to(home)

    ip = cluster.new_address()
    flags = ["--address", ip, "--listen", f"{ip}:7400"]
    up = cluster.spawn("up", *as_user, towpath, "up", example / "apps.yaml", *flags)
    cluster.wait(lambda: web.request("GET", f"http://{ip}:8000/hello").text.startswith("Hello"))
    assert 0 not in psutil.Process(up.pid).uids()
    page = web.request("GET", f"http://{ip}:7400/")
    assert (page.status, page.headers.get_content_type()) == (200, "text/html")
    up.stop(signal.SIGINT)
    cluster.assert_no_leftovers()
