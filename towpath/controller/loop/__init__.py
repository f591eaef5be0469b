"""Runs the decisions, applies and stores their effects, and works out who must look again.

Start with `step.py`. `leader.py` is the asyncio loop around it.
"""
