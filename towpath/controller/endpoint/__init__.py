"""The controller's part of the one endpoint: keys, their limits, and the totals of usage.

Gateways check keys and count requests. This package decides what is stored of both, without I/O.
"""
