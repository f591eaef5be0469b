"""A stand-in for a model server, which allocates memory on the fake devices of `gpus.py`.

It exits if the memory is not free, as a real one does. Its variables:

    SIZE, ASLEEP_SIZE     bytes on each device, awake and asleep
    START_S, HOOK_S       how long it takes to start, and to sleep or wake
    REPLY_S               how long a request takes; `?seconds=` overrides it
    SLEEP, WAKE           `fail` answers 500, and `hang` never answers
    REAL_GPU              allocate on the real device, through libcuda

A request with `?gate=` is answered once that file exists.
"""

import ctypes
import fcntl
import json
import os
import signal
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from urllib.parse import parse_qs, urlsplit

ENV = os.environ
DIRECTORY = Path(ENV["FAKE_GPUS"])
VISIBLE = ENV["CUDA_VISIBLE_DEVICES"]
DEVICES = [device.removeprefix("GPU-fake-") for device in VISIBLE.split(",") if device]
USAGE = {"prompt_tokens": 7, "completion_tokens": 3}
asleep = False
real_memory = ctypes.c_uint64()


def journal(event, **fields):
    entry = {"event": event, "app": ENV["TOWPATH_APP"], "pid": os.getpid(), "time": time.time()}
    with (DIRECTORY / "journal").open("a") as file:
        file.write(json.dumps(entry | fields) + "\n")


def holds_memory(entry, release_s):
    try:
        alive = Path(f"/proc/{entry['pid']}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        alive = False
    return alive or time.time() < entry.get("ended_at", 0) + release_s


def run_out_of_memory():
    journal("out of memory")
    print("CUDA out of memory", flush=True)
    os._exit(1)


def allocate_with_cuda(size):
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert cuda.cuInit(0) == 0
    if cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) or cuda.cuCtxSetCurrent(context):
        run_out_of_memory()
    if real_memory.value:
        assert cuda.cuMemFree_v2(real_memory) == 0
        real_memory.value = 0
    if size and cuda.cuMemAlloc_v2(ctypes.byref(real_memory), ctypes.c_size_t(size)):
        run_out_of_memory()


def allocate(size):
    if ENV.get("REAL_GPU"):
        allocate_with_cuda(size)
    else:
        book(size)


def book(size, **more):
    own = DIRECTORY / f"{os.getpid()}.allocation"
    with (DIRECTORY / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        state = json.loads((DIRECTORY / "state.json").read_text())
        paths = [path for path in DIRECTORY.glob("*.allocation") if path != own]
        others = []
        for path in paths:
            if holds_memory(entry := json.loads(path.read_text()), state["release_s"]):
                others.append(entry)
            else:
                path.unlink()  # In a long run, another process would come to have its pid.
        for device in state["devices"]:
            used = sum(entry["size"] for entry in others if device["id"] in entry["devices"])
            if device["id"] in DEVICES and used + size > device["size"] and not more:
                run_out_of_memory()
        draft = own.with_suffix(".new")
        draft.write_text(json.dumps({"pid": os.getpid(), "devices": DEVICES, "size": size, **more}))
        draft.replace(own)


def size_now():
    return int(ENV.get("ASLEEP_SIZE", 0) if asleep else ENV["SIZE"])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        global asleep
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        hook = {"/sleep": "sleep", "/wake_up": "wake"}.get(url.path)
        status = 200
        if hook:
            journal(hook, path=self.path, body=body, key=self.headers.get("Authorization"))
            if (fault := ENV.get(hook.upper())) == "hang":
                time.sleep(3600)
            time.sleep(float(ENV.get("HOOK_S", 0)))
            if fault:
                status = 500
            else:
                asleep = hook == "sleep"
                allocate(size_now())
                journal("asleep" if asleep else "awake")
        elif asleep:
            journal("request while asleep", path=self.path)
            status = 500
        elif url.path != "/health":
            journal("request", path=self.path, body=body)
            time.sleep(float(parse_qs(url.query).get("seconds", [ENV.get("REPLY_S", 0)])[0]))
            while (gate := parse_qs(url.query).get("gate")) and not Path(gate[0]).exists():
                time.sleep(0.02)
        reply = json.dumps({"app": ENV["TOWPATH_APP"], "pid": os.getpid(), "usage": USAGE}).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    server_bind = TCPServer.server_bind  # HTTPServer's own looks up the host's name.


def stop(*_):
    journal("stop")
    book(size_now(), ended_at=time.time())
    journal("stopped")
    sys.exit()


journal("start", visible=VISIBLE, share=ENV.get("TOWPATH_GPU_SHARE"), arguments=sys.argv[1:])
allocate(size_now())
signal.signal(signal.SIGTERM, stop)
time.sleep(float(ENV.get("START_S", 0)))
server = Server((ENV["HOST"], int(ENV["PORT"])), Handler)
journal("ready")
server.serve_forever()
