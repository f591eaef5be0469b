"""Enforces `max_ongoing_requests` across nodes.

All requests of a limited app pass through one proxy, its home, which counts them. A client may
reserve one of a replica's slots there before it sends its request. Only `reservations` does I/O.
"""
