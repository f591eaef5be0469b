"""Each test has an etcd of its own, to break or to lock."""

import asyncio
import json

import pytest
import trustme

from tests.harness.etcd import Etcd
from tests.store.contender import contending, until
from towpath.controller.store import LeadershipLost, StoreError, WriteRefused


async def test_three_members_bear_the_loss_of_one_but_not_of_two(stores, tmp_path):
    with Etcd(tmp_path / "etcd", members=3) as etcd:
        frozen = etcd.leader()
        etcd.members.sort(key=lambda member: member is not frozen)
        leader = stores(etcd.store(), "http://a:7400", lease_ttl=8)
        follower = stores(etcd.store(), "http://b:7400", lease_ttl=2)
        await leader.lead()
        async with contending(follower) as follower_leads:
            frozen.pause()
            await leader.commit({"a": "1"})
            await until(lambda: follower.leader == "http://a:7400")
            assert leader.leading

            frozen.kill()
            etcd.members[1].kill()
            with pytest.raises(LeadershipLost):
                await leader.commit({"unknown": "1"})
            await leader.deposed()
            assert not leader.leading
            assert "etcd" in leader.trouble
            await until(lambda: follower.leader is None and "no leader" in follower.trouble)
            assert f"{frozen.address}: connection refused" in follower.trouble
            assert not follower_leads.done()

        async with contending(leader) as leads_again:
            frozen.start()
            assert (await leads_again)["a"] == "1"
        await leader.commit({"b": "2"})
        assert leader.trouble is None


async def test_a_controller_waits_for_an_etcd_that_starts_later(stores, tmp_path):
    etcd = Etcd(tmp_path / "etcd")
    store = stores(etcd.store())
    async with contending(store) as leads:
        await until(lambda: store.trouble)
        assert "connection refused" in store.trouble
        with etcd:
            assert await leads == {}


async def test_a_full_etcd_refuses_a_commit_whole_and_takes_it_later(stores, tmp_path):
    with Etcd(tmp_path / "etcd", flags=["--quota-backend-bytes=2000000"]) as etcd:
        await (store := stores(etcd.store(), lease_ttl=30)).lead()
        acknowledged = {}
        with pytest.raises(WriteRefused, match="alarm disarm"):
            for number in range(1000):
                acknowledged_next = {"a": f"{number:04}" * 10_000}
                await store.commit(acknowledged_next)
                acknowledged = acknowledged_next
        assert store.leading

        status = json.loads(etcd.ctl("endpoint", "status", "--write-out=json"))
        etcd.ctl("compact", "--physical", str(status[0]["Status"]["header"]["revision"]))
        etcd.ctl("defrag")
        etcd.ctl("alarm", "disarm")
        await store.commit({"b": "2"})
        assert await store.lead() == acknowledged | {"b": "2"}


async def test_tls_is_verified_in_both_directions(stores, tmp_path):
    with Etcd(tmp_path / "etcd", tls=True) as etcd:
        store = stores(etcd.store(), etcd_ca_file=etcd.ca_file, etcd_cert=etcd.client_file)
        await store.lead()
        await store.commit({"a": "1"})
        assert await store.lead() == {"a": "1"}

        trustme.CA().cert_pem.write_to_path(other_ca := tmp_path / "other.pem")
        with pytest.raises(StoreError, match="certificate is not trusted"):
            await stores(etcd.store(), etcd_ca_file=other_ca, etcd_cert=etcd.client_file).lead()

        for lacking in (stores(etcd.store(), etcd_ca_file=etcd.ca_file), stores(etcd.store())):
            async with contending(lacking):
                await until(lambda lacking=lacking: lacking.trouble)
            assert "TLS settings" in lacking.trouble


async def test_with_logins_a_client_certificate_must_have_no_common_name(stores, tmp_path):
    login = {"etcd_user": "towpath", "etcd_password": "hunter2"}
    with Etcd(tmp_path / "etcd", tls=True, flags=["--bcrypt-cost=4"]) as etcd:
        etcd.require_login("towpath", "hunter2", prefix="towpath")
        named = etcd.authority.issue_cert("controller.test", common_name="towpath")
        named.private_key_and_cert_chain_pem.write_to_path(named_file := tmp_path / "named.pem")
        settings = login | {"etcd_ca_file": etcd.ca_file}
        with pytest.raises(StoreError, match="no common name"):
            await asyncio.wait_for(
                stores(etcd.store(), etcd_cert=named_file, **settings).lead(), 30
            )
        assert await stores(etcd.store(), etcd_cert=etcd.client_file, **settings).lead() == {}


async def test_logins_are_made_renewed_and_refused(stores, tmp_path):
    login = {"etcd_user": "towpath", "etcd_password": "hunter2"}
    with Etcd(tmp_path / "etcd", flags=["--bcrypt-cost=4"]) as etcd:
        await (store := stores(etcd.store(), lease_ttl=60, **login)).lead()
        etcd.require_login("towpath", "hunter2", prefix="towpath")
        await store.commit({"a": "logins were turned on"})
        # Setting a password ends the user's sessions.
        etcd.ctl("user", "passwd", "towpath", "--interactive=false", stdin="hunter2\n")
        await store.commit({"b": "the token was revoked"})

        follower = stores(etcd.store(), "http://b:7400", lease_ttl=600, **login)
        async with contending(follower) as leads:
            await until(lambda: follower.leader)
            await store.close()
            assert list(await asyncio.wait_for(leads, 30)) == ["a", "b"]

        for refused, cause in [
            (stores(etcd.store(), **login | {"etcd_password": "wrong"}), "invalid user ID or pass"),
            (stores(etcd.store()), "--etcd-user"),
            (stores(etcd.store("elsewhere"), **login), "permission denied"),
        ]:
            with pytest.raises(StoreError, match=cause):
                await refused.lead()
