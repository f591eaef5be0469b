"""Keeps and reads what the node's processes write, with their secrets hidden."""
