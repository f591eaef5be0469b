"""Sends checks and other requests to replicas, and interprets the answers."""
