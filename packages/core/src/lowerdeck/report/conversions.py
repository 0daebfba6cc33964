"""How a file's inputs and outputs differ from the model's."""

from collections.abc import Sequence

from tabulate import tabulate

from lowerdeck.backend import FileTensor


def format_conversions(ends: Sequence[FileTensor]) -> list[str]:
    """All of the file's ends in order, or nothing if they are the model's."""
    if not any(end.conversion for end in ends):
        return []
    rows = [(end.side, end.name, end.type.with_ranges(), end.conversion) for end in ends]
    table = tabulate(rows, tablefmt="plain", disable_numparse=True)
    return [
        "The file's own inputs and outputs differ, and `run` converts:",
        *(f"  {line}" for line in table.splitlines()),
    ]
