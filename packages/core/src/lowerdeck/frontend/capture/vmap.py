"""Removes `torch.vmap`, and so `associative_scan`, which is built on it, from a program."""

import warnings

from torch import fx
from torch.export import ExportedProgram


def without_vmap(program: ExportedProgram) -> ExportedProgram:
    """Return a program in which each mapped function is replaced by operators on whole batches.

    Export records only where `vmap` starts and ends. Tracing the program again resolves that, but
    is slow, so any other program is returned as it is.
    """
    graphs = (
        each.graph for each in program.graph_module.modules() if isinstance(each, fx.GraphModule)
    )
    targets = (node.target for graph in graphs for node in graph.nodes)
    if not any(getattr(target, "__name__", "") == "_add_batch_dim" for target in targets):
        return program
    with warnings.catch_warnings():
        # Torch warns of its own deprecated classes while it copies the program.
        warnings.simplefilter("ignore", FutureWarning)
        traced: ExportedProgram = program.run_decompositions({})
    traced._guards_code = program._guards_code
    return traced
