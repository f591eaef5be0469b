"""Decides where replicas run, and which ones leave to make room for others.

`planner.plan` is given an inventory and all apps' demands, and returns a decision for each app.
It edits nothing. `apps/demands.py` and `apps/inventory.py` build its input from the cluster's
state, and `apps/scheduling.py` carries its decisions out.
"""
