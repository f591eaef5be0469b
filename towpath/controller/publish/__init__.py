"""Renders what others read: the long-poll documents, and status."""
