"""What keeps an app or a secret closed must outlast changes and rollbacks."""

import pytest

from tests.controller.world import World, spec
from towpath.config.app import AppInput
from towpath.controller.deployments import history, secret_values
from towpath.controller.rollouts.moves import pre_deploy_key
from towpath.controller.rollouts.preparations import copy_id
from towpath.controller.state.refusals import Conflict
from towpath.controller.workloads import commands

SOURCE = "sha256:" + "0" * 64


def way_in(world):
    group = world.feeds.value("TARGET_GROUPS").get("a/http")
    return group and {name: group.get(name) for name in ("route_prefix", "hosts", "models")}


@pytest.mark.parametrize(
    ("guard", "change"),
    [
        ({"internal": True}, {"kind": "worker"}),
        ({"hosts": ["a.example"]}, {"kind": "worker"}),
        ({"models": ["m"]}, {"kind": "worker"}),
        ({"models": ["m"]}, {"protocols": ["grpc"]}),
    ],
)
def test_a_server_that_stops_serving_http_is_not_opened_meanwhile_or_by_a_rollback(guard, change):
    world = World(1)
    world.apply(a=spec(**guard))
    world.settle()
    before = way_in(world)

    world.apply(a=spec(2, **change))
    assert way_in(world) is None
    world.settle()
    world.command(commands.rollback, "a")
    world.settle()

    assert way_in(world) == before


def test_a_rollback_to_a_provider_whose_secret_has_gone_is_refused():
    world = World(1)
    world.command(secret_values.set_values, {"A": "1", "B": "2"}, "admin")
    for secret in "AB":
        provider = {"url": "https://provider.test/v1", "secret": secret}
        world.apply(a=AppInput.model_validate({"provider": provider, "models": ["m"]}).to_spec())
        world.run(2)
    world.command(secret_values.delete, "A", "admin")

    with pytest.raises(Conflict, match="needs the secret A"):
        world.command(commands.rollback, "a")


def test_a_reader_sees_no_query_of_a_path_that_towpath_calls():
    paths = {name: f"/{name}?key=sesame" for name in ("health", "info", "metrics")}
    assert "sesame" not in spec(**paths).without_secrets().model_dump_json()


def test_a_deleted_app_keeps_no_source_in_the_store():
    world = World(1)
    for app in (spec(), spec(source=SOURCE), spec(2)):
        change = commands.apply(world.state, {"a": app})
        world.command(history.recording, change, history.Origin())
        record = world.state.apps["a"]
        world.editor.apply([record.but(stable=record.current, move=None)])
    assert history.kept_sources(world.state) == {SOURCE}

    world.command(commands.delete, "a")

    assert not history.kept_sources(world.state)


@pytest.mark.parametrize(
    ("prepare", "copies"),
    [("make", 1), ("fetch $TOWPATH_DATA_DIR", 2), (["sh", "-c", "echo $TOWPATH_APP"], 2)],
)
def test_apps_share_no_copy_whose_prepare_is_for_one_of_them(prepare, copies):
    world = World(1)
    world.apply(**dict.fromkeys("ab", spec(source=SOURCE, prepare=prepare)))
    assert len({copy_id(app, 1) for app in world.state.apps.values()}) == copies


def test_the_same_pre_deploy_runs_in_each_folder_of_a_source():
    world, folders = World(1), {"a": "orders", "b": "orders", "c": "billing"}
    world.apply(**{n: spec(source=SOURCE, pre_deploy="migrate", cwd=f) for n, f in folders.items()})
    a, b, c = (pre_deploy_key(app, 1) for app in world.state.apps.values())
    assert a == b != c
