"""What a replica says of itself."""

import json
import os
import signal

import pytest

from tests.agent.bench import eventually
from towpath.agent.logs.mask import Mask
from towpath.agent.probes.info import BadInfo, parse_info
from towpath.wire.targets import ReplicaInfo

FIRST = {"model_ids": ["a"], "stats": {"load": 1}, "metadata": {"rank": 0}}


async def serve(bench, path="/info"):
    return await bench.serve(env={"INFO": json.dumps(FIRST)}, order={"info": path})


async def test_models_and_stats_follow_and_metadata_stays_for_one_run(bench):
    report = await serve(bench)
    assert report.info == ReplicaInfo(**FIRST)
    bench.set(info={"model_ids": ["org/b:1"], "stats": {"load": 2}, "metadata": {"rank": 9}})
    await bench.until(
        info=ReplicaInfo(model_ids=["org/b:1"], stats={"load": 2}, metadata={"rank": 0})
    )
    os.kill(report.pid, signal.SIGKILL)
    await bench.until(phase="backoff", info=None)
    assert (await bench.until(phase="healthy")).info == ReplicaInfo(**FIRST)


@pytest.mark.parametrize(
    ("reply", "complaint"), [("<html>", "JSON"), ("x" * 2**21, "256 KiB")], ids=["html", "huge"]
)
async def test_bad_reply_is_reported_and_ignored(bench, reply, complaint):
    good = await serve(bench)
    bench.set(info=reply)
    assert complaint in await eventually(lambda: bench.report().info_error)
    assert (bench.report().phase, bench.report().info) == ("healthy", good.info)
    bench.set(info=FIRST)
    await bench.until(info_error=None)


async def test_info_path_changes_without_a_restart(bench):
    report = await serve(bench, "/missing?status=404")
    assert (report.info, report.info_error) == (None, "the reply is HTTP 404; check the info path")
    for path, info in (("/info", ReplicaInfo(**FIRST)), (None, None)):
        bench.orders["r1"] = bench.orders["r1"].model_copy(update={"info": path})
        bench.assign()
        await bench.until(info=info, info_error=None, pid=report.pid)


def test_openai_model_list_works_as_it_is():
    models = [{"id": name, "object": "model", "created": 1} for name in ("z", "org/a:q4", "z")]
    body = json.dumps({"object": "list", "data": models}).encode()
    assert parse_info(body, Mask()) == ReplicaInfo(model_ids=["org/a:q4", "z"])


def test_replica_may_have_nothing_to_say():
    assert parse_info(b"{}", Mask()) == ReplicaInfo()


def test_nulls_and_secrets_are_not_published():
    body = b'{"stats": {"a": null, "b": NaN, "c": {"d": 1e999}}, "metadata": {"k": ["x hunter22"]}}'
    info = parse_info(body, Mask(["hunter22"]))
    assert info == ReplicaInfo(stats={"c": {}}, metadata={"k": ["x ********"]})


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("", "not a JSON object"),
        ("[]", "not a JSON object"),
        ("[" * 100_000, "not a JSON object"),
        ('{"model_ids": ["\\ud800"]}', "not a JSON object"),
        ('{"status": "ok"}', "none of model_ids"),
        ('{"model_ids": "a"}', "model_ids in the reply"),
        ('{"data": [{"name": "a"}]}', "data in the reply"),
        ('{"model_ids": [""]}', "empty or too long"),
        (json.dumps({"model_ids": ["é" * 129]}), "empty or too long"),
        (json.dumps({"model_ids": [str(n) for n in range(257)]}), "more than 256 models"),
        (json.dumps({"stats": {"a": "x" * 4096}}), "stats is larger than 4 KiB"),
        ('{"metadata": {"a": ' + "[" * 8 + "]" * 8 + "}}", "more than 8 deep"),
    ],
    ids=lambda text: text[:20],
)
def test_reply_past_a_limit_is_refused(body, complaint):
    with pytest.raises(BadInfo, match=complaint):
        parse_info(body.encode(), Mask())
