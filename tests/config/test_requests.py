"""`warmup` and `probe_headers` as people write them."""

import pytest

from towpath.config.app import AppInput
from towpath.config.app_file import read_app_file
from towpath.config.body import parse_body
from towpath.config.errors import ConfigError
from towpath.longpoll import patch


def read(tmp_path, fields, top=""):
    path = tmp_path / "apps.yaml"
    path.write_text(f"{top}\napps:\n  a:\n    command: x\n    {fields}\n")
    return read_app_file(path)[0].apps["a"]


@pytest.mark.parametrize("text", ["GET /a", "{request: GET  /a}", "[GET /a]"])
def test_one_request_has_several_spellings(tmp_path, text):
    (request,) = read(tmp_path, f"warmup: {text}").to_spec().warmup
    assert (request.method, request.path, request.body) == ("GET", "/a", None)


def test_a_body_keeps_its_json_types_all_the_way_to_the_agent(tmp_path):
    anchor = 'x-body: &body {n: 1, t: 0.5, on: true, stop: null, text: "1", no: no, list: [007, ~]}'
    spec = read(tmp_path, "warmup: {request: POST /a, json: *body}", anchor)
    spec = parse_body(AppInput, spec.model_dump_json(exclude_unset=True).encode())
    sent = patch.apply({}, patch.diff({}, spec.model_dump(mode="json", exclude_none=True)))
    body = AppInput.model_validate(sent).warmup[0].body
    wanted = {"n": 1, "t": 0.5, "on": True, "stop": None, "text": "1", "no": "no"}
    assert repr(body) == repr(wanted | {"list": ["007", None]})


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ("warmup: /warm", "write a method and a path, like POST /warm"),
        ("warmup: {request: GET /, jsno: 1}", "warmup.jsno: unknown field; did you mean json?"),
        ("warmup: [{json: 1}]", "request: is missing"),
        ("warmup: {request: POST /, json: 1e999}", "is not valid JSON"),
        (f"warmup: {{request: POST /, json: {'x' * 70_000}}}", "larger than 64 KiB"),
        (f"warmup: [{'GET /, ' * 17}]", "more than 16 entries"),
        ("protocols: [grpc]\n    warmup: GET /", "warmup requests need HTTP"),
        ("probe_headers: {'X Key': hunter22}", "is not a header name"),
        ("probe_headers: {Content-Length: 1}", "the agent sets Content-Length itself"),
        ('probe_headers: {X: "hunter22\\r\\nY: 1"}', "is not one line of ASCII text"),
        ("probe_headers: {X: hunter22$}", "write $NAME, or $$ for a dollar sign"),
        ("stop_command: ' '", "stop_command is empty"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_has_a_remedy(tmp_path, fields, complaint):
    with pytest.raises(ConfigError) as refusal:
        read(tmp_path, fields)
    assert complaint in str(refusal.value)
    assert "hunter22" not in str(refusal.value)
