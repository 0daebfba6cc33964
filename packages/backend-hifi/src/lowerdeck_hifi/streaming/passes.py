"""The passes for streaming models, and their places in the pipeline."""

from collections.abc import Callable

from lowerdeck.backend import Compilation
from lowerdeck.ir import Graph
from lowerdeck.passes import Pass, Pipeline, apply_rewrites, narrow_convolutions
from lowerdeck_hifi.streaming.delay_lines import update_in_place
from lowerdeck_hifi.streaming.layout import overwritten_tail_as_concat, store_channels_last
from lowerdeck_hifi.streaming.taps import single_window_as_pointwise


def _narrow(graph: Graph) -> None:
    narrow_convolutions(graph)
    apply_rewrites(graph, [overwritten_tail_as_concat, single_window_as_pointwise])


def _on_graphs(name: str, edit: Callable[[Graph], None]) -> Pass[Compilation]:
    def run(compilation: Compilation) -> None:
        for graph in compilation.module.graphs:
            edit(graph)

    return Pass(name, run)


def insert_passes(pipeline: Pipeline[Compilation]) -> None:
    pipeline.insert_before("simplify", _on_graphs("state-layout", store_channels_last))
    pipeline.insert_after("simplify", _on_graphs("narrow", _narrow))
    pipeline.insert_after("legalize", _on_graphs("delay-lines", update_in_place))
