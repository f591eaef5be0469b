"""Jobs on a schedule, on a fake clock."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from tests.controller.test_shipping_simulation import ShippingNode
from tests.controller.world import World, spec
from towpath.spec.schedule import next_tick

BERLIN = "Europe/Berlin"


class JobWorld(World):
    node_type = ShippingNode


def ticks(schedule, start, count):
    time, found = datetime.fromisoformat(start).replace(tzinfo=UTC).timestamp(), []
    for _ in range(count):
        time = next_tick(schedule, BERLIN, time + 0.25)
        found.append(f"{datetime.fromtimestamp(time, ZoneInfo(BERLIN)):%d %H:%M%z}")
    return found


@pytest.mark.parametrize(
    ("schedule", "start", "expected"),
    [
        ("30 2 * * *", "2027-03-27", ["27 02:30+0100", "28 03:00+0200", "29 02:30+0200"]),
        ("30 2 * * *", "2027-10-30", ["30 02:30+0200", "31 02:30+0200", "01 02:30+0100"]),
        ("30 2 * * *", "2027-10-31 01:10", ["01 02:30+0100"]),
        ("0 * * * *", "2027-03-27 23:30", ["28 01:00+0100", "28 03:00+0200", "28 04:00+0200"]),
        ("0 * * * *", "2027-10-30 23:30", ["31 02:00+0200", "31 02:00+0100", "31 03:00+0100"]),
    ],
)
def test_a_change_of_daylight_saving_time_neither_loses_nor_repeats_a_run(
    schedule, start, expected
):
    assert ticks(schedule, start, len(expected)) == expected


def test_a_tick_is_skipped_while_the_last_run_goes_on():
    world = JobWorld(1)
    world.apply(job=spec(kind="job", schedule="* * * * *", env={"TAKES": "90"}))
    world.run(190)
    runs = [(run.created_at, run.state) for run in world.state.runs_of("job")]
    assert runs == [(60, "SUCCEEDED"), (120, "SKIPPED"), (180, "RUNNING")]


def test_the_ticks_that_no_controller_saw_make_one_late_run():
    world = JobWorld(1)
    world.apply(job=spec(kind="job", schedule="*/5 * * * *", env={"TAKES": "1"}))
    world.now += 1000
    world.start_controller()
    world.run(20)
    assert [run.state for run in world.state.runs_of("job")] == ["SUCCEEDED"]
    assert world.app("job").next_run_at == 1200


def test_a_run_that_fits_nowhere_starts_once_its_job_is_corrected():
    world, job = JobWorld(1), {"kind": "job", "schedule": "*/5 * * * *", "env": {"TAKES": "1"}}
    world.apply(job=spec(gpus=64, **job))
    world.run(310)
    assert [run.waits for run in world.state.runs_of("job")] == [True]
    world.apply(job=spec(**job))
    world.run(20)
    assert [(run.revision, run.state) for run in world.state.runs_of("job")] == [(2, "SUCCEEDED")]
