"""Turns YAML and JSON text into plain values, within limits and with the place of each."""
