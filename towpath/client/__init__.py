"""Towpath's public Python API."""
