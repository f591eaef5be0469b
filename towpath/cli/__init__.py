"""The `towpath` command."""

from towpath.cli.program import main

__all__ = ["main"]
