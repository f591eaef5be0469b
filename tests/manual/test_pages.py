"""The manual's pages are current, their examples are valid, and their links lead somewhere."""

import re
import runpy

import pytest

from tests.manual.pages import DOCS, ROOT, Passage, opening, page
from towpath.config.app import AppInput
from towpath.config.app_file import read_app_file
from towpath.config.settings import AgentSettings, ControllerSettings
from towpath.config.sources import load_settings
from towpath.config.up import UpSettings

GUIDES = sorted(path.stem for path in DOCS.glob("guides/*.md"))
PAGES = [*ROOT.glob("*.md"), *DOCS.rglob("*.md"), *ROOT.glob("examples/*/*.md")]


def test_the_generated_pages_are_current():
    generate = runpy.run_path(str(ROOT / "scripts/generate_docs.py"))["generate"]
    stale = [path.name for path, text in generate() if path.read_text() != text]
    assert not stale, "Run .venv/bin/python scripts/generate_docs.py."


def defaults(text):
    """The second column by the first, for tables that have a Default column."""
    rows = re.findall(r"(?m)^\| `([-a-z_.]+)` \|(?: `([^`]*)`)? \|", text)
    return {name.lstrip("-").replace("-", "_"): default for name, default in rows}


@pytest.mark.parametrize("model", [ControllerSettings, AgentSettings, UpSettings])
def test_every_setting_is_listed_with_a_default_that_can_be_typed(model):
    daemons, _, up = page("reference/settings.md").text.partition("## `towpath up`")
    listed = defaults(daemons) | (defaults(up) if model is UpSettings else {})
    given = {name: listed[name] for name in model.model_fields if listed[name]}
    assert dict(load_settings(model, given, {}, None)) == dict(model())


def test_every_field_of_an_app_is_listed_with_a_default_that_can_be_typed(tmp_path):
    listed = defaults(page("reference/app-file.md").text)
    given = ", ".join(f"{name}: {listed[name]}" for name in AppInput.model_fields if listed[name])
    (path := tmp_path / "apps.yaml").write_text(f"apps:\n  a: {{command: x, {given}}}\n")
    assert dict(read_app_file(path)[0].apps["a"]) == dict(AppInput(command="x"))


def test_every_app_file_in_the_manual_and_the_examples_is_valid(tmp_path):
    blocks = [block for path in PAGES for block in Passage(path.read_text()).blocks("yaml")]
    files = [block for block in blocks if re.search(r"(?m)^apps:", block)]
    files += [path.read_text() for path in ROOT.glob("examples/*/apps.yaml")]
    assert len(files) > len(GUIDES)
    for text in files:
        (path := tmp_path / "apps.yaml").write_text(text)
        assert read_app_file(path)[0].apps


def test_the_example_of_settings_is_valid(tmp_path):
    (path := tmp_path / "agent.yaml").write_text(page("reference/settings.md").block("yaml"))
    assert load_settings(AgentSettings, {}, {}, path).label == {"disk": "ssd"}


def test_every_guide_opens_with_an_example_that_a_test_runs():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert set(GUIDES) == set(re.findall(r'\bopening\("([a-z-]+)"\)', tests))
    assert [guide for guide in GUIDES if "```" not in opening(guide).text] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [path.relative_to(ROOT) for path in DOCS.rglob("*.md")]
    assert [path for path in pages if f"({path})" not in readme] == []


def anchors(path):
    prose = re.sub(r"(?s)```.*?```", "", path.read_text())
    headings = re.findall(r"(?m)^#+ (.+)$", prose)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for source in PAGES:
        for link in re.findall(r"\[[^]]*\]\((?!https?:)([^)]+)\)", source.read_text()):
            name, _, anchor = link.partition("#")
            target = source.parent / name if name else source
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{source.name}: {link}")
    assert not broken


def test_every_page_that_the_code_names_exists():
    sources = [ROOT / "Dockerfile", *ROOT.glob("towpath/**/*.py"), *ROOT.glob("deploy/**/*.yaml")]
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []
