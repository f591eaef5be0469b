"""What is sent of a directory."""

import shutil
import subprocess
from pathlib import Path

import pytest

from towpath.cli.shipping.directory import read_source
from towpath.wire import sources
from towpath.wire.sources import BadSource, Entry

FILES = {
    ".gitignore": "\ufeff*.log\r\nbuild/\r\n",
    ".towpathignore": "\ufeffdocs/\r\n",
    "sub/.gitignore": "!kept.log\n",
    **dict.fromkeys(["main.py", "a.log", "sub/kept.log", "build/out", "docs/page"], ""),
    **dict.fromkeys(["apps.yaml", ".env", "sub/.env.local", ".environment"], ""),
}
SENT = [".environment", ".gitignore", ".towpathignore", "main.py", "sub/.gitignore", "sub/kept.log"]


@pytest.fixture
def tree(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, newline="")
    return tmp_path


def read(directory):
    return read_source(directory, directory / "apps.yaml", 2**20)


def paths(directory):
    return [entry.path for entry in read(directory).entries]


def test_a_checkout_and_an_export_send_what_git_would_add(tree):
    exported = read(tree)
    subprocess.run(["git", "init", "-q", tree], check=True)
    subprocess.run(["git", "init", "-q", tree / "sub"], check=True)
    assert (paths(tree), read(tree).name) == (SENT, exported.name)
    subprocess.run(["git", "-C", tree, "add", "-f", ".env", "a.log", "main.py"], check=True)
    (tree / "main.py").unlink()
    assert set(paths(tree)) ^ set(SENT) == {".env", "a.log", "main.py"}
    assert paths(tree / "build") == ["out"]


def test_a_repositorys_rules_hold_for_its_folders_even_without_git(tree, monkeypatch):
    subprocess.run(["git", "init", "-q", tree], check=True)
    (tree / ".git/info").mkdir(exist_ok=True)
    (tree / ".git/info/exclude").write_text("*.pem")
    for name in ("key.pem", "other.log"):
        (tree / "sub" / name).touch()
    with_git = [paths(tree / folder) for folder in ("", "sub", "build")]
    assert with_git == [SENT, [".gitignore", "kept.log"], ["out"]]
    monkeypatch.setenv("PATH", "")
    assert [paths(tree / folder) for folder in ("", "sub", "build")] == with_git


def test_a_backup_is_refused(tree):
    shutil.copy(Path(__file__).parents[1] / "formats/shipping-3/cluster.backup", tree / "saved")
    with pytest.raises(BadSource, match="has the backup saved"):
        read(tree)


@pytest.mark.parametrize(
    "links", [{"a": "/etc"}, {"a": "../x"}, {"sub/up": "..", "b": "sub/up/.."}]
)
def test_a_link_that_leads_outside_is_refused(tree, links):
    for name, target in links.items():
        (tree / name).symlink_to(target)
    with pytest.raises(BadSource, match="leads outside"):
        read(tree)


@pytest.mark.parametrize("names", [["../a"], ["/a"], ["a//b"], ["a", "a/b/c"], ["a", "a"], ["a\0"]])
def test_a_listing_with_an_impossible_path_is_refused(names):
    with pytest.raises(BadSource):
        sources.check_entries([Entry(name, "file", 0, []) for name in names])


def test_too_many_files_are_refused_before_any_is_read(tree, monkeypatch):
    monkeypatch.setattr(sources, "MAX_FILES", 3)
    monkeypatch.setattr(sources, "digest", None)
    with pytest.raises(BadSource, match=r"over 3 files.*\.towpathignore"):
        read(tree)


def test_a_new_file_changes_few_pages_of_a_long_listing():
    entries = [Entry(f"file{number}", "file", 0, []) for number in range(5000)]
    _, before = sources.listing(entries)
    _, after = sources.listing([Entry("file10b", "file", 0, []), *entries])
    assert len(after.keys() - before.keys()) <= 3 < len(before) / 10
