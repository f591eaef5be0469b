"""Every released command, flag, route, JSON member, setting and Python name still exists."""

import os
import re
import subprocess
import sys

from tests.upgrade.released import COMMIT, HERE, TREE, Release

# The release described its replies with the short forms that only a file may use, such as a string
# for `warmup`, but always sent the long ones. What agents report is no part of the manual.
NEVER_USED = re.compile(r"^JSON get /v1/apps\S* 200 \S*\.(warmup|sleep|\w*memory)\b|/report body ")


def surface(env):
    command = [sys.executable, HERE / "surface.py"]
    return set(subprocess.check_output(command, env=os.environ | env, text=True).splitlines())


def test_nothing_that_was_released_is_gone(tmp_path):
    released, today = surface(Release(tmp_path).env), surface({})
    assert not {line for line in released - today if not NEVER_USED.search(line)}
    assert "flag towpath apply --take-over" in today - released
    kinds = {line.split()[0] for line in released}
    assert kinds == {"command", "flag", "route", "parameter", "JSON", "setting", "Python"}


def test_the_archive_is_the_released_package(tmp_path):
    def git(directory, *words):
        done = subprocess.run(["git", *words], cwd=directory, capture_output=True, text=True)
        return done.stdout.strip()

    Release(tmp_path)
    git(tmp_path, "init")
    git(tmp_path, "add", "--force", "towpath")
    assert git(tmp_path, "write-tree", "--prefix=towpath/") == TREE
    # The check above needs no history. A checkout that has the commit confirms `TREE` as well.
    assert git(HERE, "rev-parse", "--verify", "--quiet", f"{COMMIT}:towpath") in (TREE, "")
