"""Towpath runs replicas of any server behind HAProxy.

The public Python API is what `towpath.client` exports. Every other module is private.
"""
