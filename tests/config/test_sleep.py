"""The fields that share GPUs and put replicas to sleep."""

import pytest
from pydantic import ValidationError

from towpath.config.app import AppInput

HOOKS = {"request": "POST /sleep?level=1", "wake": "POST /wake_up"}


@pytest.mark.parametrize(
    ("fields", "count"),
    [({}, 0), ({"gpus": 0.5}, 1), ({"gpu_memory": "1GiB"}, 1), ({"gpus": 2, "gpu_memory": 9}, 2)],
)
def test_gpu_memory_alone_asks_for_one_device(fields, count):
    assert AppInput(command="x", **fields).to_spec().gpu_count == count


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gpus": 0.5, "gpu_memory": "1GiB"}, "fraction"),
        ({"gpu_memory": "1GiB", "sleep": HOOKS | {"gpu_memory": "2GiB"}}, "more than"),
        ({"sleep": HOOKS | {"gpu_memory": "2GiB"}}, "needs a GPU"),
        ({"sleep": HOOKS, "protocols": ["grpc"]}, "need HTTP"),
        ({"sleep": HOOKS | {"wake": []}}, "at least 1"),
        ({"sleep": HOOKS, "command": None, "targets": ["10.0.0.1:80"]}, "cannot go with targets"),
    ],
)
def test_fields_that_contradict_each_other_are_refused(fields, message):
    with pytest.raises(ValidationError, match=message):
        AppInput.model_validate({"command": "x", **fields})


def test_a_spec_with_sleep_is_read_back_as_it_was_stored():
    wake = ["POST /wake_up", {"request": "POST /rpc", "json": {"method": "reload_weights"}}]
    spec = AppInput.model_validate({"command": "x", "gpus": 1, "sleep": HOOKS | {"wake": wake}})
    assert AppInput.model_validate_json(spec.model_dump_json(exclude_none=True)) == spec
    assert spec.sleep.wake[1].body == {"method": "reload_weights"}
