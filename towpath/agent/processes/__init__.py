"""Supervises the processes that outlive the agent.

`supervised.py` looks after one command: it starts, adopts, restarts and stops it. Replicas and
`prepare` commands are its subclasses, and `supervisor.py` holds all of one kind. A *run* is one
execution of a command; a restart begins a new run.
"""
