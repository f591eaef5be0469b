"""Decides where replicas run, and which ones leave to make room for others.

`planner.plan` is given an inventory and all apps' demands, and returns a decision for each app.
`inventory.py` builds the inventory from the cluster's state. `workloads/` declares the demands and
offers, and carries the decisions out.
"""
