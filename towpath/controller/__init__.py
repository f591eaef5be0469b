"""Decides what runs where, stores it, and publishes it."""
