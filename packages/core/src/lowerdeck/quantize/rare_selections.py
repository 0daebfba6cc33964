"""Keeps in float the layers on a selection that calibration has hardly seen."""

from collections import Counter

from lowerdeck.ir import Graph, Precision, Value
from lowerdeck.quantize.selection import Selection
from lowerdeck.quantize.summary import Mend

_FEWEST_ROWS = 8
"""The range of fewer rows than this says little about the next row."""


def keep_rare_selections_in_float(
    graph: Graph, selected_rows: Counter[Value], selection: Selection
) -> Mend | None:
    """Leave in float each node that saw too few selected rows, such as an unused expert's."""
    rare = [
        node
        for node in graph.all_nodes()
        if node in selection.static
        and any(
            value.type.depends_on_data and selected_rows[value] < _FEWEST_ROWS
            for value in (*node.inputs, *node.outputs)
        )
    ]
    for node in rare:
        node.precision |= Precision.FLOAT32
    why = f"the calibration batches select fewer than {_FEWEST_ROWS} rows for them"
    return Mend.of("Left the layers on a selection in float", why, rare) if rare else None
