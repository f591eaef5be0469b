"""Small documents for tests of the agent's decisions."""

from towpath.wire.targets import Peer, Target, TargetGroup


def peer(name: str) -> Peer:
    return Peer(node=name, ip=f"10.0.0.{name[1:]}", agent_port=7401, peer_port=7402)


def group(app="chat", *, protocol="http", homes=(), term=1, **placed) -> TargetGroup:
    """`group(a="n1")` has one target, a, on node n1."""
    targets = {
        name: Target(ip=peer(node).ip, port=30000 + ord(name[0]), node=node, revision=1)
        for name, node in placed.items()
    }
    limit = {"homes": [*map(peer, homes)], "home_term": term, "max_ongoing_requests": 2}
    return TargetGroup(
        app_name=app,
        protocol=protocol,
        route_prefix=f"/{app}",
        targets=targets,
        **(limit if homes else {}),
    )
