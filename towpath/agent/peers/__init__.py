"""Probes the other nodes and judges their health, so that failover needs no controller.

`health` makes the decisions and does no I/O.
"""
