"""Commands over several lines, read from YAML and run by the real shell."""

import subprocess
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from towpath.config.app_file import read_app_file
from towpath.config.errors import ConfigError
from towpath.config.shell import join_flag_lines, lost_flags

SHOW = "show() { printf '[%s]' \"$@\"; }\n"


def command_in(tmp_path, block):
    style, _, body = block.partition("\n")
    path = tmp_path / "apps.yaml"
    path.write_text(f"apps:\n  a:\n    command: {style}\n{textwrap.indent(body, ' ' * 6)}\n")
    return read_app_file(path)[0].apps["a"].command


def output(script):
    return subprocess.run(["/bin/sh", "-c", SHOW + script], capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    "block",
    [
        "|\nshow x\n--key k\n-v",
        "|\nshow x\n  --key k\n  -v\n",
        ">\nshow x\n  --key k\n  -v",
        ">-\nshow x\n--key k\n-v",
        "|\nshow x \\\n  --key k\n  -v",
        "|\nshow x \\ \n  --key k \\\n\n  -v",
        "|\nshow x  # it's the model\n\n  # --old 1\n  --key k  # see --help\n  -v # last",
        "|\nshow x \\\n  # the key\n  --key k \\\n  -v",
        "|\ncd /\n# It needs --key.\nshow x\n# --old 1\n--key k\n-v",
        "|\nshow x\n# Give it --key k\n--key k\n-v\n# Never give it --old",
        ">\n# It needs\n# a key.\n\nshow x\n  # the key\n  --key k\n\n-v # last",
        "|\ncd /\nA=$((1 << 2)) B=${A#4}\nshow 'x'\n  --key \"k\"\n  -v\ntrue",
        "|\nif true; then\n  show x\n    --key k\n    -v\nfi",
        "|\ncat <<'END' >/dev/null\nit's\nEND\nshow x\n\t--key k\n\t-v",
    ],
)
def test_flags_on_their_own_lines_reach_the_program(tmp_path, block):
    command = command_in(tmp_path, block)
    assert output(join_flag_lines(command)) == "[x][--key][k][-v]"
    assert lost_flags(command) == []


@pytest.mark.parametrize(
    "script",
    [
        "show 'a\n-b' \"c\n-d\"",
        "show 'a\\' '\n-b'",
        'show "$(echo "a\n-b")" "it\'s (\n-c"',
        "cat <<END\n- a\n  - b\nEND",
        "cat <<-A; cat <<'B C'\n\t- a\n\tA\n- b\nB C\nshow c",
        "show a\\ #'\n-b'",
        "show ${UNSET:-a\n-b}",
        "case -v in\n  -h) show help;;\n  -v) show version;;\nesac",
    ],
)
def test_quotes_and_here_documents_keep_their_meaning(script):
    assert output(join_flag_lines(script)) == output(script) != ""


@pytest.mark.parametrize(
    ("block", "warning"),
    [
        ("|\nshow x # --key secret", "has --key behind a #"),
        (">\nshow x \\\n--key secret", "has a backslash before a space"),
        ("|\nshow x \\ # the model\n  --key secret", "has a backslash before a space"),
        ("|\nshow x\xa0--key secret", "has a no-break space before a flag"),
        ("|\nshow x &&\n  --key=secret", "starts with --key after the end of a command"),
        ("|\nshow\n  x\n  --key secret", "an indented line that does not start with -"),
        ("|\nshow x\n  --key\n  secret", "an indented line that does not start with -"),
        ("|\nbash -lc 'show x\n  --key secret'", "--key on a line of its own in the script"),
        ("\n- sh\n- -c\n- |\n  show x\n  --key secret", "--key on a line of its own in the script"),
    ],
)
def test_flags_that_would_still_be_lost_are_a_warning(tmp_path, block, warning):
    (said,) = lost_flags(command_in(tmp_path, block))
    assert warning in said
    assert "secret" not in said


@pytest.mark.parametrize(
    ("block", "lost"),
    [
        (">\nshow x\n# the key\n--key secret", "--key"),
        (">-\nshow x  # the model\n--key=secret", "--key"),
        (">\nshow x\n  -v\n# the\n# key\n--key secret", "--key"),
        (">\nshow x\n\n# --old 1\n--key secret\n\n-v", "--key"),
        (">\n# start it\nshow x --key secret", "show"),
        (">\nshow --model # which one\nx", "x"),
        (">\nbash -c 'show x # the model\n--key secret'", "--key"),
        ('"show x # the model\n--key secret"', "--key"),
        ("\n- sh\n- -c\n- >\n  show x # the model\n  --key secret", "--key"),
    ],
)
def test_code_that_yaml_folds_into_a_comment_is_refused(tmp_path, block, lost):
    with pytest.raises(ConfigError) as refusal:
        command_in(tmp_path, block)
    assert f"apps.yaml:3: apps.a.command: has {lost} behind a #" in str(refusal.value)
    assert "secret" not in str(refusal.value)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*"\n\n -a#'\"`\\;(){}", "$(", "${", "$((", "<<a", "\n-"])))
def test_any_text_is_read_and_changes_only_if_a_line_starts_with_a_dash(pieces):
    script = "".join(pieces)
    assert all("; " in warning for warning in lost_flags(script))
    if not any(line.lstrip().startswith("-") for line in script.split("\n")):
        assert join_flag_lines(script) == script
