"""The command line: parse, call, print. Each command imports what it needs as it runs."""

from runsleuth.cli.app import main

__all__ = ["main"]
