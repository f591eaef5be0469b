"""Decides how many replicas each app has, and moves each replica through its life."""
