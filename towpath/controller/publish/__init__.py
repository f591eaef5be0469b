"""Renders the state as long-poll documents and as status."""
