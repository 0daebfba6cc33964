"""The command line. Commands import the compiler when they run, so that `--help` is instant."""

from lowerdeck.cli.commands import main

__all__ = ["main"]
