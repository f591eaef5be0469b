"""Decides how requests reach apps: routes, models, static targets, homes, keys and usage."""
