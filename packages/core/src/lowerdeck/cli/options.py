"""What several commands share: argument types, options, checks and plain tables."""

from pathlib import Path
from typing import Any

import click

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_PATH = click.Path(exists=True, path_type=Path)
PATH = click.Path(path_type=Path)

target_option = click.option("--target", "-t", required=True, help="See `lowerdeck targets`.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def table(rows: Any) -> str:
    from tabulate import tabulate

    return tabulate(rows, tablefmt="plain", disable_numparse=True)
