"""Keys: what is stored and published of them, and what a restore cannot undo."""

import pytest

from tests.controller.world import World, spec
from towpath.agent.link.revocations import with_memory
from towpath.controller import backup, tokens
from towpath.controller.serving import keys
from towpath.controller.state.formats import parse_records
from towpath.controller.state.records import CertificateRecord
from towpath.controller.state.refusals import Conflict, NotFound
from towpath.wire.gateway import KeyRing, key_hash
from towpath.wire.keys import NewKey


def create(world, name, secret=None, **fields):
    return world.command(keys.create, NewKey(name=name, **fields), secret or f"secret-of-{name}")


def ring(world):
    return KeyRing.model_validate(world.feeds.value("ASSIGNMENT/n1")["key_ring"])


def opened_by(key_ring):
    return sorted(grant.name for grant in key_ring.grants.values())


def restore(world, saved):
    records = backup.restored(world.state, parse_records(saved), force=True)
    world.store = {record.path: record.text() for record in records}
    world.start_controller()


def test_a_key_is_stored_as_a_hash_and_published_with_its_limits():
    world = World(1)
    assert ring(world) == KeyRing(version=ring(world).version)
    made = create(world, "ci", models=["m"], requests_per_minute=5, expires="30d")
    assert made.expires_at == world.now + 30 * 86400
    assert made.secret not in str(world.store) + str(world.feeds.value("EVENTS"))
    grant = ring(world).grants[key_hash(made.secret.encode())]
    assert (grant.name, grant.models, grant.requests_per_minute) == ("ci", ["m"], 5)
    assert ring(world).required


def test_a_new_key_comes_with_the_url_of_a_node_that_serves():
    assert create(World(0), "ci").url is None
    world = World(2)
    node = world.state.nodes["n2"]
    world.editor.apply([world.state.nodes["n1"].but(draining=True)])
    for bind in (node.facts.address, "0.0.0.0"):
        facts = node.facts.model_copy(update={"public_ip": bind})
        world.editor.apply([world.state.nodes["n2"].but(facts=facts)])
        assert create(world, f"k{bind}", bind).url == f"http://{node.facts.address}:8000/v1"


def test_the_endpoint_stays_closed_when_every_key_is_revoked():
    world = World(1)
    world.apply(chat=spec(models=["m"]), web=spec())
    create(world, "ci")
    world.command(keys.revoke, "ci")
    for _ in range(2):
        groups = world.feeds.value("TARGET_GROUPS")
        assert (ring(world).required, ring(world).grants) == (True, {})
        assert [key for key, group in groups.items() if group.get("needs_key")] == ["chat/http"]
        world.start_controller()


def test_a_name_is_free_again_once_its_key_is_revoked():
    world = World(1)
    create(world, "ci", expires="1s")
    with pytest.raises(Conflict, match="already a key ci"):
        create(world, "ci", "another")
    world.run(1)
    assert [each.state for each in keys.listed(world.state)] == ["EXPIRED"]
    world.command(keys.revoke, "ci")
    with pytest.raises(NotFound):
        world.command(keys.revoke, "ci")
    create(world, "ci", "another")
    assert [each.state for each in keys.listed(world.state)] == ["REVOKED", "ACTIVE"]
    assert list(ring(world).grants) == [key_hash(b"another")]


def test_making_a_key_warns_of_what_it_closes():
    world = World(1)
    world.apply(chat=spec(models=["m"], route="/chat", protocols=["http", "grpc"]))
    first, grpc, typo = create(world, "a", models=["m", "n"]).warnings
    assert "first key" in first and "gRPC calls to app chat are refused" in grpc and "'n'" in typo
    assert create(world, "b").warnings == [grpc]


def test_only_the_latest_revocations_are_kept(monkeypatch):
    monkeypatch.setattr(keys, "MAX_REVOKED", 2)
    world = World(1)
    for name in "abc":
        create(world, name)
        world.command(keys.revoke, name)
        world.tick()
    assert [each.name for each in keys.listed(world.state)] == ["b", "c"]


def test_a_restore_neither_reopens_the_endpoint_nor_revives_a_key():
    world = World(1)
    while_open = dict(world.store)
    for name in ("kept", "revoked"):
        create(world, name)
    with_both = dict(world.store)
    world.command(keys.revoke, "revoked")

    restore(world, while_open)
    assert (ring(world).required, opened_by(ring(world))) == (True, [])
    restore(world, with_both)
    assert opened_by(ring(world)) == ["kept"]


def test_a_restore_revives_no_token_and_no_older_certificate():
    world = World(1)
    old, new = (CertificateRecord(host="a.test", pem=f"{n}", ends_at=n) for n in (1, 2))
    world.apply(a=spec(hosts=["a.test"], https=True))
    world.command(lambda _: iter([old]))
    leaked = world.command(tokens.create, "admin", "leaked")
    backed_up = dict(world.store)
    world.command(tokens.revoke, leaked.id, "own")
    world.command(tokens.create, "reader", "later")
    world.command(lambda _: iter([new]))

    restore(world, backed_up)

    assert {token.name for token in world.state.tokens.values()} & {"leaked", "later"} == {"later"}
    assert world.state.certificates["a.test"].pem == "2"


@pytest.mark.parametrize("backed_up", ["while open", "with both"])
def test_a_node_tells_a_controller_with_a_new_store_what_its_backup_lacks(backed_up):
    world = World(1)
    stores = {"while open": dict(world.store)}
    for name in ("kept", "revoked"):
        create(world, name)
    stores["with both"] = dict(world.store)
    world.command(keys.revoke, "revoked")
    on_node = ring(world)

    world.store = stores[backed_up]
    world.start_controller()
    on_node, forgotten = with_memory(ring(world), on_node)
    assert on_node.required and "revoked" not in opened_by(on_node)
    world.command(keys.revoke_again, forgotten)
    assert (ring(world).required, opened_by(ring(world))) == (True, opened_by(on_node))
    newer = on_node.model_copy(update={"version": ring(world).version})
    assert with_memory(ring(world), on_node) == (newer, None)
