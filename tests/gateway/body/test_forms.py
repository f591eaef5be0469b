"""The form readers, compared with the standard library's on generated and damaged forms."""

import email
from urllib.parse import parse_qsl, urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.body.fuzzing import damaged, edited
from towpath.gateway.body import parse_body
from towpath.gateway.errors import ApiError

MULTIPART = b'Multipart/Form-Data; charset=utf-8; boundary="a;b"'
URL_ENCODED = b"application/x-www-form-urlencoded"
DECOY = b'\r\n--a;\r\nContent-Disposition: form-data; name="model"\r\n\r\ndecoy\r\n'
MODEL = ["name=model", 'name="model"', 'filename="x"; NAME = "model"']
OTHER = ['name="file"; filename="model"', 'name="f"; filename="a; name=model"', 'name="models"']
model_names = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=12)


def multipart(*parts) -> bytes:
    head = b"--a;b\r\nContent-Disposition: form-data; %s\r\n\r\n%s\r\n"
    return b"".join(head % (name.encode(), value) for name, value in parts) + b"--a;b--\r\n"


@st.composite
def multipart_forms(draw):
    contents = st.binary(max_size=20) | st.just(DECOY)
    parts = draw(st.lists(st.tuples(st.sampled_from(OTHER), contents), max_size=3))
    model = draw(st.sampled_from(MODEL)), draw(model_names).encode()
    parts.insert(draw(st.integers(0, len(parts))), model)
    return multipart(*parts)


def fields(data):
    head = b"Content-Type: " + MULTIPART + b"\r\n\r\n"
    parts = email.message_from_bytes(head + data).get_payload()
    return [
        (p.get_param("name", header="content-disposition"), p.get_payload(decode=True))
        for p in parts
    ]


@settings(derandomize=True, deadline=None)
@given(multipart_forms())
def test_the_model_of_a_multipart_form_is_found_and_renamed(data):
    body, before = parse_body(data, MULTIPART), fields(data)

    assert body.model.encode() == dict(before)["model"]
    after = fields(edited(data, body.rename("né")))
    assert after == [(name, "né".encode() if name == "model" else value) for name, value in before]


@settings(derandomize=True, deadline=None, max_examples=400)
@given(damaged(multipart_forms(), [b"\r\n", b"--a;b", b"\r\n--a;b\r\n", b'"', b"\r\n\r\n", b"--"]))
def test_a_damaged_multipart_form_is_refused_or_stays_readable_after_an_edit(data):
    try:
        body = parse_body(data, MULTIPART)
    except ApiError as error:
        assert error.status == 400
    else:
        assert parse_body(edited(data, body.rename("served")), MULTIPART).model == "served"


@pytest.mark.parametrize(
    ("data", "content_type", "cause"),
    [
        (multipart((MODEL[0], b"a"), (MODEL[1], b"b")), MULTIPART, "more than once"),
        (multipart((OTHER[0], DECOY)), MULTIPART, "names no"),
        (multipart((MODEL[0], b"a"), (OTHER[0], b"b"))[:-12], MULTIPART, "cut short"),
        (multipart((MODEL[0], b"a")), b"multipart/form-data", "one boundary"),
        (multipart((MODEL[0], b"\xff")), MULTIPART, "must be"),
        (multipart(*[(OTHER[0], b"")] * 1001), MULTIPART, "more than 1000"),
        (b"model=a&%6Dodel=b", URL_ENCODED, "more than once"),
        (b"model=a" + b"&" * 1000, URL_ENCODED, "more than 1000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(data, content_type, cause):
    with pytest.raises(ApiError, match=cause):
        parse_body(data, content_type)


queries = model_names.map(
    lambda name: urlencode({"a": "model=x", "model": name, "b": "&"}).encode()
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(queries | damaged(queries, [b"&", b"=", b"%", b"+", b"&model=y"]))
def test_a_url_encoded_form_is_refused_or_has_the_model_that_a_server_would_see(data):
    def models(text):
        pairs = parse_qsl(text.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
        return [value.encode("latin-1") for name, value in pairs if name == "model"]

    try:
        body = parse_body(data, URL_ENCODED)
    except ApiError as error:
        assert error.status == 400
    else:
        assert models(data) == [body.model.encode()]
        assert models(edited(data, body.rename("a&é"))) == ["a&é".encode()]
