"""Counts the tokens of each request, and holds keys to their limits.

A meter (`meters.py`) watches a reply pass. It takes the usage that the server reports
(`reported.py`), or else estimates it (`estimates.py`). An `Account` (`accounts.py`) books the
result to the worker's totals and to the key's limits.
"""
