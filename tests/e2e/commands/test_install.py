"""An installed Towpath runs the example, with no help from the checkout."""

import shutil
import signal
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.harness import web

ROOT = Path(__file__).parents[3]
CONDA_PYTHON = ROOT / ".tools/conda-python/bin/python"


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
def test_a_clean_install_serves_the_example(cluster, tmp_path, source, interpreter):
    python, towpath = tmp_path / "venv/bin/python", tmp_path / "venv/bin/towpath"
    run(interpreter, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lend(project["dependencies"], next(tmp_path.glob("venv/lib/*/site-packages")))
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", source(tmp_path), cwd=tmp_path)
    found = run(python, "-c", "import towpath.client as c; print(c.__file__)", cwd=tmp_path)
    assert Path(found.strip()).is_relative_to(tmp_path)

    example = shutil.copytree(ROOT / "examples/hello", tmp_path / "hello")
    ip = cluster.new_address()
    flags = ["--address", ip, "--listen", f"{ip}:7400"]
    up = cluster.spawn("up", towpath, "up", example / "apps.yaml", *flags)
    cluster.wait(lambda: web.request("GET", f"http://{ip}:8000/hello").text.startswith("Hello"))
    page = web.request("GET", f"http://{ip}:7400/")
    assert (page.status, page.headers.get_content_type()) == (200, "text/html")
    up.stop(signal.SIGINT)
    assert cluster.leftovers() == []
