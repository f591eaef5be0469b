"""Deployments, their undoing, and secrets."""
