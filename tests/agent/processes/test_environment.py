"""What a replica is given: its arguments, variables and secrets."""

import os
import subprocess

import pytest

from tests.agent.bench import SERVER
from towpath.agent.processes.command import arguments
from towpath.agent.processes.environment import read_env_file
from towpath.agent.processes.errors import CannotStart
from towpath.spec.run import RunSpec


async def test_replica_inherits_all_but_the_agents_secrets(bench, monkeypatch, tmp_path):
    withheld = ["TOWPATH_TOKEN", "TOWPATH_ETCD_PASSWORD", "NOTIFY_SOCKET", "GRPC_PORT"]
    for name in [*withheld, "KEPT", "PORT", "CUDA_VISIBLE_DEVICES"]:
        monkeypatch.setenv(name, "agent's")
    (tmp_path / ".env").write_text("KEY=from-file\nTYPED=from-file\n")
    typed = "a 'b' \"c\" $HOST \\n é\n"
    await bench.serve(env={"TYPED": typed}, env_file=".env", cwd=str(tmp_path))
    variables = bench.variables()
    assert not variables.keys() & set(withheld)
    wanted = {
        "HOST": bench.address,
        "PORT": "30000",
        "CUDA_VISIBLE_DEVICES": "",
        "TOWPATH_APP": "chat",
        "TOWPATH_REPLICA": "r1",
        "TOWPATH_NODE": "n1",
        "KEPT": "agent's",
        "KEY": "from-file",
        "TYPED": typed,
    }
    assert {name: variables[name] for name in wanted} == wanted
    assert bench.request("GET", "/env")["cwd"] == str(tmp_path)
    assert "from-file" not in bench.record().read_text()


async def test_replica_sees_only_its_own_gpus(bench):
    report = await bench.serve(env={"CUDA_VISIBLE_DEVICES": "7"}, order={"gpus": ["1", "3"]})
    assert report.gpus == ["1", "3"]
    assert bench.variables()["CUDA_VISIBLE_DEVICES"] == "1,3"


def test_list_command_has_only_the_replicas_address_expanded():
    words = ["serve", "$HOST:${PORT}", "$PORTAL", "$HOME", "$GRPC_PORT", "a b;*"]
    variables = {"HOST": "::1", "PORT": "80", "PORTAL": "x", "HOME": "/root"}
    assert arguments(words, variables) == ["serve", "::1:80", *words[2:]]


OWN_PID = "sh -c 'echo $$ $A'"


@pytest.mark.parametrize(
    "line",
    [
        OWN_PID,
        f"  {OWN_PID}\n",
        f"A='x y' {OWN_PID} 2>&1",
        f'cd / && export A="a;b" && {OWN_PID} < /dev/null',
        f". /dev/null\ntrue; {OWN_PID} \\\n  --flag 'a|b'",
        "\"sh\" -c 'echo $$ $A'",
        f"#!/bin/sh\n# It's the server.\n{OWN_PID}  # Not a trap.\n# The end.\n",
        f"{OWN_PID} --workers $(echo 1 | cat) --threads `echo 2` $((1 + 2))",
        f"cd / || exit 1; true & {OWN_PID}",
        f"if true; then\n  export A=$(echo a | cat)\nfi\n{OWN_PID}",
        f"cat > /dev/null <<END\ntrap x\nEND\n{OWN_PID}",
    ],
)
def test_plain_shell_line_becomes_its_last_command(line):
    child = subprocess.Popen(arguments(line, {}), stdout=subprocess.PIPE, text=True)
    pid, *rest = child.communicate()[0].split()
    assert int(pid) == child.pid
    assert rest == subprocess.check_output(["sh", "-c", line], text=True).split()[1:]


@pytest.mark.parametrize(
    "line",
    [
        "echo a; printf b",
        "false || printf b",
        "false && echo b",
        "echo a | tr a b",
        "echo a & wait",
        "exit 3",
        "'exit' 3",
        "exec echo a",
        "trap 'echo bye' EXIT; printf a",
        "if true; then trap 'echo bye' EXIT; fi\n/bin/echo a",
        "alias say=echo\nsay a",
        "echo 'f() { echo a; }' | {\n. /dev/stdin\nf\n}",
        ". /dev/stdin <<END\nf() { echo a; }\nEND\nf",
        "PATH=/nowhere; kill -0 $$",
        "echo a |\ntr a b",
        "(\n/bin/echo a\n) > /dev/null",
        "for x in a b\ndo /bin/echo $x; done",
        "case a in\na) /bin/echo a;;\nesac",
        "# Nothing.",
        "> /dev/null /bin/echo a",
        "for x in a b; do echo $x; done",
        "if true\nthen echo a\nfi",
        "{ echo a; }",
        "! false",
        "f() { echo a; }; f",
        "echo $(echo a; echo b)",
        'echo "$(echo ";" b)"',
        "echo ${UNSET:-a; b}",
        "cat <<END\na\nEND",
        "echo a # b; c",
        "echo 'a\\nb'",
        "A=1",
        "echo 'unclosed",
        "echo " + "'a'\"b\"" * 5000 + "(",
    ],
    ids=lambda line: line[:30],
)
def test_shell_line_keeps_its_meaning(line):
    ours = subprocess.run(arguments(line, {}), capture_output=True)
    plain = subprocess.run(["/bin/sh", "-c", line], capture_output=True)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)


@pytest.mark.parametrize(
    "word", ["$(build)/sh", "`build`/sh", '"$(build)/sh"', "$(build)/s$(echo h)"]
)
def test_a_substitution_in_the_programs_name_runs_once(word, tmp_path):
    line = f"build() {{ echo built >> log; echo /bin; }}\n{word} -c 'echo $$'"
    child = subprocess.Popen(arguments(line, {}), stdout=subprocess.PIPE, cwd=tmp_path)
    assert int(child.communicate()[0]) == child.pid
    assert (tmp_path / "log").read_text() == "built\n"


ENV_FILE = """# keys
export A=plain

B = "two words" # note
C='$HOME ${A} #1'
D="first
second"
E=
F=pässword==
"""


@pytest.mark.parametrize(
    "saved",
    [
        ENV_FILE,
        ENV_FILE.rstrip(),
        "\ufeff" + ENV_FILE,
        "\ufeff" + ENV_FILE.replace("\n", "\r\n") + "\r\n \r\n",
        ENV_FILE.replace("\n", "\r"),
    ],
)
def test_env_file_as_editors_save_it(tmp_path, saved):
    (tmp_path / "env").write_bytes(saved.encode())
    assert read_env_file(RunSpec(env_file="env", cwd=str(tmp_path))) == {
        "A": "plain",
        "B": "two words",
        "C": "$HOME ${A} #1",
        "D": "first\nsecond",
        "E": "",
        "F": "pässword==",
    }


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"A=1\n\n\nhunter22\n", "line 4, is not NAME=VALUE"),
        (b"A=1\nKEY: hunter22\n", "line 2, is not NAME=VALUE"),
        (b'A="hunter22\n', "line 1, is not NAME=VALUE"),
        (b"A=hunter22\0\n", "line 1, is not NAME=VALUE"),
        (b"A=hunter22\nPORT=80\n", "line 2, sets PORT"),
        ("A=hunter22".encode("utf-16"), "is not UTF-8"),
        (b"A=hunter22\n" * 100_000, "larger than 1 MiB"),
    ],
    ids=range(7),
)
def test_bad_env_file_is_refused_without_quoting_it(tmp_path, content, complaint):
    (tmp_path / "env").write_bytes(content)
    with pytest.raises(CannotStart, match=complaint) as refusal:
        read_env_file(RunSpec(env_file=str(tmp_path / "env")))
    assert "hunter22" not in refusal.value.failure.model_dump_json()


def test_env_file_must_be_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(CannotStart, match="is not a regular file"):
            read_env_file(RunSpec(env_file=str(path)))


async def test_secrets_are_hidden_in_failures_and_logs(bench, tmp_path):
    (tmp_path / "env").write_text('KEY=hunter22\nPEM="line-one\nline-two"\nDEBUG=1\n')
    bench.run('echo "$KEY $DEBUG $PEM"; exit 1', env_file=str(tmp_path / "env"))
    report = await bench.until(phase="backoff")
    assert report.failure.output == "******** 1 ********\n********"
    await bench.stop()
    assert bench.lines()[:2] == report.failure.output.splitlines()


async def test_secret_stays_hidden_after_the_file_and_the_agent_change(bench, tmp_path):
    (tmp_path / "env").write_text("KEY=hunter22\n")
    await bench.serve(f"echo $KEY; {SERVER}", env_file=str(tmp_path / "env"))
    (tmp_path / "env").write_text("KEY=another-one\n")
    await bench.reopen()
    assert bench.lines()[0] == "********"
    await bench.stop()
    await bench.reopen()
    assert bench.lines()[0] == "********"
    files = [path for path in bench.directory.rglob("*") if path.is_file()]
    assert files
    assert not any(b"hunter22" in path.read_bytes() for path in files)
