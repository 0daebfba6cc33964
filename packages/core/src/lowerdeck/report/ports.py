"""Formats inputs, outputs, byte sizes and tables for reports, as text and as JSON."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import humanize
from tabulate import tabulate

from lowerdeck.ir import Expr, Port, dtype_name

format_bytes = functools.partial(humanize.naturalsize, format="%.1f")


def indented_table(rows: Sequence[Sequence[Any]], *headers: str, **options: Any) -> list[str]:
    """Return the lines of a table of plain columns. `options` go to `tabulate`."""
    table = tabulate(rows, headers, "plain", disable_numparse=True, **options)
    return [f"  {line}" for line in table.splitlines()]


def format_port(port: Port) -> str:
    if port.type is None:
        return "a size" if isinstance(port.literal, Expr) else f"always {port.literal!r}"
    details = [port.type.with_ranges(), "channels-last" * port.channels_last, port.type.quant]
    return ", ".join(map(str, filter(None, details)))


def port_to_dict(port: Port) -> dict[str, Any]:
    if port.type is None:
        return {
            "name": port.name,
            "value": str(port.literal) if isinstance(port.literal, Expr) else port.literal,
        }
    quant = port.type.quant
    return {
        "name": port.name,
        "dtype": dtype_name(port.type.dtype),
        "shape": list(port.type.max_shape),
        "dynamic_axes": [
            axis for axis, size in enumerate(port.type.shape) if isinstance(size, Expr)
        ],
        "channels_last": port.channels_last,
    } | ({"scale": quant.scale, "zero_point": quant.zero_point} if quant else {})


def methods_to_dict(methods: Mapping[str, tuple[Sequence[Port], Sequence[Port]]]) -> dict[str, Any]:
    return {
        name: {
            "inputs": list(map(port_to_dict, inputs)),
            "outputs": list(map(port_to_dict, outputs)),
        }
        for name, (inputs, outputs) in methods.items()
    }
