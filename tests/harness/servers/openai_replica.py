"""A stand-in for a model server, whose replies a test can pace. It has only the standard library.

Any POST under /v1 but those of the Responses API gets a chat completion.
 Members of a JSON body steer it:

    stream      send events, with usage only if `stream_options` asks for it
    gate        after the first event, or before a plain reply, wait until this file exists
    ending      the text of a stream's second event, in place of "lo"
    status      answer with this error
    keep        write the request's messages to the journal

$STEERING is a JSON object of such members, for callers that cannot add any.

It answers 404 to a `model` other than $SERVED_MODEL, if that is set. It writes a `post` to the
harness's journal for each request, and a `left` for each whose caller went away at the gate.
"""

import hashlib
import json
import os
import secrets
import select
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 2}}
RESPONSES = {}


def record(event, **fields):
    with Path(os.environ["HARNESS_JOURNAL"]).open("a") as journal:
        journal.write(json.dumps({"event": event, **fields}) + "\n")


def use_tool(body):
    """Call the first tool, and then say what it gave."""
    if results := [item["output"] for item in body["input"] if "output" in item]:
        content = [{"type": "output_text", "text": results[0], "annotations": []}]
        return {"type": "message", "id": "msg_1", "role": "assistant", "content": content}
    name = body["tools"][0]["name"]
    return {"type": "function_call", "call_id": "call_1", "name": name, "arguments": "{}"}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        if not self.path.startswith("/v1/responses/"):
            return self.answer(200, {})
        id_, _, action = self.path.removeprefix("/v1/responses/").partition("/")
        found = RESPONSES.pop(id_, None) if self.command == "DELETE" else RESPONSES.get(id_)
        return self.answer(
            200 if found else 404, {"data": []} if action == "input_items" else found
        )

    do_DELETE = do_GET

    def respond(self, body):
        """The Responses API, whose responses only this process knows."""
        previous = body.get("previous_response_id")
        if previous and previous not in RESPONSES:
            return self.answer(404, {})
        turn = RESPONSES[previous]["turn"] + 1 if previous else 1
        response = {"metadata": body.get("metadata"), "previous_response_id": previous}
        response |= {"id": f"resp_{secrets.token_hex(8)}", "turn": turn, "usage": USAGE}
        if body.get("tools"):
            response |= {"output": [use_tool(body)], "usage": None}
        RESPONSES[response["id"]] = response | {"pid": os.getpid()}
        if not body.get("stream"):
            return self.answer(200, RESPONSES[response["id"]])
        self.begin_stream()
        for kind in ("response.created", "response.completed"):
            self.event(json.dumps({"type": kind, "response": RESPONSES[response["id"]]}))
        return self.wfile.write(b"0\r\n\r\n")

    def do_POST(self):
        if self.path.endswith("/cancel"):
            self.do_GET()
            return
        left, digest, start = int(self.headers["Content-Length"]), hashlib.sha256(), b""
        while left and (piece := self.rfile.read(min(left, 2**20))):
            left, start = left - len(piece), start or piece
            digest.update(piece)
        body = {}
        with suppress(ValueError):
            body = json.loads(start)
        body = json.loads(os.environ.get("STEERING", "{}")) | body
        seen = {"model": body.get("model"), "tag": body.get("tag"), "sha256": digest.hexdigest()}
        kept = {"messages": body["messages"]} if body.get("keep") else {}
        record("post", **seen, **kept, headers=dict(self.headers))
        if os.environ.get("SERVED_MODEL", body.get("model")) != body.get("model"):
            self.answer(404, {"error": {"message": "no such model"}})
        elif "status" in body:
            self.answer(body["status"], {"error": {"message": "as asked"}})
        elif self.path == "/v1/responses":
            self.respond(body)
        elif body.get("stream"):
            self.stream(body)
        elif self.pass_gate(body):
            choice = {"index": 0, "message": {"role": "assistant", "content": "Hello"}}
            seen |= {"version": os.environ.get("VERSION"), "port": os.environ["PORT"]}
            self.answer(200, {**seen, "choices": [choice], "usage": USAGE})

    def answer(self, status, document):
        data = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def begin_stream(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def stream(self, body):
        self.begin_stream()
        self.event(json.dumps({"choices": [{"index": 0, "delta": {"content": "Hel"}}]}))
        if not self.pass_gate(body):
            return
        ending = body.get("ending", "lo")
        self.event(json.dumps({"choices": [{"index": 0, "delta": {"content": ending}}]}))
        if body.get("stream_options", {}).get("include_usage"):
            self.event(json.dumps({"choices": [], "usage": USAGE}))
        self.event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def event(self, text):
        data = f"data: {text}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def pass_gate(self, body) -> bool:
        while "gate" in body and not Path(body["gate"]).exists():
            if select.select([self.connection], [], [], 0.02)[0]:
                record("left", tag=body.get("tag"))
                self.close_connection = True
                return False
        return True


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer((os.environ["HOST"], int(os.environ["PORT"])), Handler).serve_forever()
