"""Decisions about nodes: membership, liveness, proxies, ports, home proxies and shutdown."""
