"""Drives this node's proxy: computes its routes, applies them, and measures its traffic.

`routes`, `sample_interval` and `traffic` make decisions and do no I/O.
"""
