"""Argument types, options and output formatting that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_PATH = click.Path(exists=True, path_type=Path)
PATH = click.Path(path_type=Path)

target_option = click.option("--target", "-t", required=True, help="See `lowerdeck targets`.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def combined(*options: Decorator) -> Decorator:
    """Return one decorator that adds several options to a command, in this order."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def table(rows: Any) -> str:
    """Format rows as plain aligned columns."""
    from tabulate import tabulate

    return tabulate(rows, tablefmt="plain", disable_numparse=True)
