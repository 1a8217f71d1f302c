"""The `baguan` command."""

from baguan.flows.cli.commands import main

__all__ = ["main"]
