"""Sends an app's `source` to the cluster."""
