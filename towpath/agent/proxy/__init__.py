"""Drives this node's proxy: computes its routes, applies them, and measures its traffic.

`routes`, `sampling`, `sync_state` and `traffic` make decisions and do no I/O.
"""
