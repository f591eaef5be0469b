"""The agent, which runs one node. This package is not part of the public API.

`link` follows the controller's documents and sends it reports. `replicas`, `proxy` and `gateway`
run the node's processes. `gpus` measures its devices, `peers` checks on other nodes, and `limits`
keeps the reservations of limited apps. `node.py` connects these parts, and `daemon.py` starts them.
"""
