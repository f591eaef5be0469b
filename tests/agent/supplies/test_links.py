from towpath.agent.supplies.links import Links


def test_a_new_agent_keeps_only_the_ports_that_a_process_knows(tmp_path):
    old = Links(tmp_path / "links.json", "127.0.0.1")
    old.add(["used", "deleted"])

    new = Links(tmp_path / "links.json", "127.0.0.1")
    new.forget_all_but({"used"})

    assert new.addresses == {"used": old.addresses["used"]}
