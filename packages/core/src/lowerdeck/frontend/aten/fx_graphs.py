"""Visits the nodes of an exported FX graph and of its subgraphs, and imports each one."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload
from torch.types import py_sym_types
from torch.utils import _pytree as pytree

from lowerdeck.errors import UnsupportedError
from lowerdeck.frontend.aliasing import Tensor
from lowerdeck.frontend.aten import schemas
from lowerdeck.frontend.aten.calls import CallImporter
from lowerdeck.frontend.aten.control_flow import IMPORTERS, ControlFlowImporter
from lowerdeck.frontend.aten.squeezing import require_same_rank
from lowerdeck.frontend.symbolic.scalars import import_scalar
from lowerdeck.frontend.symbolic.sizes import SizeReader
from lowerdeck.ir import Builder, Graph, Origin, Value
from lowerdeck.ir.ops.aten_call import aten_name

_WRAPPERS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def all_calls(module: fx.GraphModule) -> Iterator[fx.Node]:
    """Yield the call nodes of a graph and of its subgraphs."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            yield from (node for node in part.graph.nodes if node.op == "call_function")


def origin_of(node: fx.Node) -> Origin:
    """Return a node's operator name, innermost module path and stack trace."""
    target: Any = node.target
    name = aten_name(target) if isinstance(target, OpOverload) else target.__name__
    path, _ = next(reversed((node.meta.get("nn_module_stack") or {"": ("", "")}).values()))
    return Origin(name, path, node.meta.get("stack_trace") or "")


def _in_module_of_weights(b: Builder, origin: Origin, args: Any) -> Origin:
    """Attribute a call in a branch or a loop to the submodule whose stored tensor it reads, if any.

    Export gives all of those calls the module path of the `cond` or the loop itself.
    """
    names = (x.root.read(b).name for x in pytree.tree_leaves(args) if isinstance(x, Tensor))
    modules = (name.rpartition(".")[0] for name in names)
    inner = (path for path in modules if path and path.startswith(origin.module))
    return replace(origin, module=next(inner, origin.module))


class GraphImporter:
    """Imports FX graphs into one IR graph."""

    def __init__(
        self, graph: Graph, sizes: SizeReader, calls: CallImporter, is_nested: bool = False
    ) -> None:
        self._graph, self._sizes, self._calls = graph, sizes, calls
        self._is_nested = is_nested

    def run(self, module: fx.GraphModule, operands: Sequence[Any]) -> Sequence[Any]:
        """Import a graph, given an operand for each placeholder, and return its results."""
        results: dict[fx.Node, Any] = dict(
            zip(module.graph.find_nodes(op="placeholder"), operands, strict=True)
        )
        for node in module.graph.nodes:
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                is_tensor = isinstance(found, torch.Tensor)
                results[node] = (
                    Tensor(Value.constant(found), node.meta["val"]) if is_tensor else found
                )
            elif node.op == "call_function":
                args, kwargs = fx.map_arg((node.args, node.kwargs), results.__getitem__)
                results[node] = self._call(node, args, kwargs)
        returned = fx.map_arg(module.graph.output_node().args[0], results.__getitem__)
        return returned if isinstance(returned, list | tuple) else [returned]

    def _run_in(self, graph: Graph, module: fx.GraphModule, operands: Sequence[Any]) -> Any:
        """Import a branch or a loop's function into its own graph."""
        importer = GraphImporter(graph, self._sizes, self._calls.into(graph), is_nested=True)
        if graph is self._graph:
            return importer.run(module, operands)
        with self._sizes.from_data.nested():
            return importer.run(module, operands)

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        fake: Any = node.meta.get("val")
        origin = origin_of(node)
        if self._is_nested and isinstance(target, OpOverload):
            origin = _in_module_of_weights(Builder(self._graph), origin, args)
        b = Builder(self._graph, origin=origin)
        if target is operator.getitem:
            item = args[0][args[1]]
            if isinstance(item, Tensor) and isinstance(fake, torch.Tensor):
                item.fake = fake
            return item
        if isinstance(fake, (*py_sym_types, int, float)):
            return import_scalar(target, args, fake, self._sizes, b)
        if origin.op in ("squeeze", "squeeze_"):
            require_same_rank(b, node, args[0].read(b))
        if isinstance(target, OpOverload):
            return self._calls.call(target, schemas.bind(target, args, kwargs), fake, origin)
        if origin.op in _WRAPPERS:
            position = next(i for i, arg in enumerate(args) if isinstance(arg, fx.GraphModule))
            return self.run(args[position], args[position + 1 :])
        if origin.op in IMPORTERS:
            results = IMPORTERS[origin.op](ControlFlowImporter(b, self._run_in, fake), *args)
            return self._calls.with_exported_sizes(b, results, fake)
        raise UnsupportedError(
            f"The model uses `{origin.op}`, which cannot be compiled.\n  {origin}\n"
            "  Write it with `torch.cond`, `torch.while_loop`, `scan`, `map` or a Python loop."
        )
