"""Chooses the node and devices for each new replica."""
