"""Real servers that need a key or a warmup, cannot start, or stop their own workers."""

import shlex
import sys

from tests.harness.llama import CHAT_MODEL, LLAMA_SERVER, chat_app, llama_command


def test_llama_server_behind_a_key_on_a_line_of_its_own(shared, tmp_path):
    (tmp_path / "env").write_text("KEY=hunter22\n")
    command = " ".join(llama_command()) + "\n  --alias small\n  --api-key $KEY"
    body = {"prompt": "Hi", "max_tokens": 1}
    spec = chat_app(command=command, env_file=str(tmp_path / "env"), info="/v1/models")
    spec["warmup"] = {"request": "POST /v1/completions", "json": body}
    shared.put("chat", spec)
    remedy = "warmup request 1: HTTP 401; give the server's key in probe_headers"
    shared.wait(lambda: remedy in shared.app("chat")["message"])

    shared.deploy("chat", spec | {"probe_headers": {"Authorization": "Bearer $KEY"}})
    assert [target["model_ids"] for target in shared.targets("chat").values()] == [["small"]]
    assert shared.node.request("POST", "/chat/v1/completions", json=body).status == 401


def test_llama_servers_router_has_no_model_until_it_loads_one(shared, tmp_path):
    (tmp_path / "small.gguf").symlink_to(CHAT_MODEL)
    command = f"{LLAMA_SERVER} --models-dir {tmp_path} --host $HOST --port $PORT -t 1 -c 256"
    env = {"LLAMA_CACHE": str(tmp_path / "cache")}
    shared.deploy("router", chat_app(command=command, info="/v1/models", env=env))

    def models():
        (target,) = shared.targets("router").values()
        return target["model_ids"]

    assert [model["id"] for model in shared.node.get("/router/v1/models").json["data"]] == ["small"]
    assert models() == []
    assert shared.node.request("POST", "/router/models/load", json={"model": "small"}).status == 200
    shared.wait(lambda: models() == ["small"])


def test_llama_server_without_its_model_says_so_in_one_line(shared):
    command = [word.replace(".gguf", "-gone.gguf") for word in llama_command()]
    shared.put("chat", chat_app(command=command))
    shared.wait(lambda: shared.app("chat")["state"] == "FAILED")
    # The server sometimes exits before it has written its log. A later restart then tells.
    cause = "-gone.gguf' (No such file or directory)"
    shared.wait(lambda: shared.app("chat")["message"].endswith(cause))


def test_gunicorn_stops_its_own_workers(shared):
    server = f"{shlex.quote(sys.executable)} -m gunicorn wsgiref.simple_server:demo_app"
    spec = {"command": f"{server} -b $HOST:$PORT -w 2", "stop_command": "kill -INT $PID"}
    shared.deploy("site", spec | {"health": "/"})
    shared.scale("site", 0)
    shared.wait(lambda: not shared.app("site")["replicas"])
    log = shared.cli("logs", "site").stdout
    assert ("Handling signal: int" in log, "Handling signal: term" in log) == (True, False)
