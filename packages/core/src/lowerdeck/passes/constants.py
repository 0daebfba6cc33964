"""Folding, inspecting and copying constants."""

from collections.abc import Collection, Iterable

import torch

from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Builder, Graph, Node, Value, ops
from lowerdeck.ir.builder import fold
from lowerdeck.ir.op import REGISTRY
from lowerdeck.passes.rewriting import Replacement, Rewrite


def folding(limit_bytes: int, may_not_run: bool = False) -> Rewrite:
    """Return the rewrite that folds operators on constants, if that adds at most `limit_bytes`.

    An operator that fails on its constants is an error, unless its graph `may_not_run`.
    """

    def fold_constants(b: Builder, node: Node) -> Replacement:
        types = [value.type for value in node.outputs]
        try:
            return fold(node.op, node.inputs, node.attrs, types, limit_bytes)
        except (IndexError, RuntimeError) as error:
            if may_not_run:
                return None
            raise LowerdeckError(
                f"`{node.origin.op}` fails on the model's own constants: {error}\n  {node.origin}\n"
                "  Check that the model runs in PyTorch on inputs of these shapes."
            ) from error

    return Rewrite(tuple(REGISTRY.values()), fold_constants)


def uniform(value: Value) -> float | None:
    """Return the number that fills a constant or a broadcast constant, or None if there is none."""
    while repeated := value.made_by(ops.broadcast):
        value = repeated.inputs[0]
    data = value.real_data
    if data is None or not data.numel() or data.is_complex():
        return None
    first, last = data[(0,) * data.dim()].item(), data[(-1,) * data.dim()].item()
    return first if first == last and (data.numel() == 1 or bool((data == first).all())) else None


def integers(value: Value) -> list[int] | None:
    """Return the elements of constant indices as a flat list, or None if they are not constant."""
    return None if value.data is None else value.data.flatten().tolist()


def constant_storages(graphs: Iterable[Graph]) -> set[int]:
    """Return the address of the memory that holds each constant of some graphs."""
    constants = (value.data for graph in graphs for value in graph.constants())
    return {data.untyped_storage().data_ptr() for data in constants if data is not None}


def own_constants(graphs: Iterable[Graph], borrowed: Collection[int]) -> None:
    """Give each constant dense memory of its own, so the model may change after compiling.

    `borrowed` are the `constant_storages` of the imported graphs, which are the model's tensors.
    A dense tensor that a pass has computed since is not copied. Each copy frees what it replaces,
    and graphs that share a tensor share its copy, so memory grows by at most one set of weights.
    """
    sharers: dict[int, list[Value]] = {}
    for graph in graphs:
        for value in graph.constants():
            sharers.setdefault(id(value.data), []).append(value)
    for values in sharers.values():
        data = values[0].data
        assert data is not None
        storage = data.untyped_storage()
        is_dense = data.is_contiguous() and data.nbytes == storage.nbytes()
        if is_dense and storage.data_ptr() not in borrowed:
            continue
        copy = data.clone(memory_format=torch.contiguous_format)
        for value in values:
            value.data = copy
