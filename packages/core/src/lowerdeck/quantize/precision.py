"""Which scheme each node falls under."""

import difflib
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

import torch

from lowerdeck.backend import Scheme, Target
from lowerdeck.errors import LowerdeckError, UnsupportedError
from lowerdeck.ir import Graph, Node, Precision
from lowerdeck.quantize.options import Quantize


def find_scheme(target: Target, name: str, has_integer_io: bool) -> Scheme:
    for scheme in target.schemes:
        if scheme.name == name:
            policy = scheme.policy.for_integer_io if has_integer_io else None
            return replace(scheme, policy=policy) if policy else scheme
    known = ", ".join(scheme.name for scheme in target.schemes)
    way_out = f"Its schemes are: {known}." if known else "It has none: leave `quantize` out."
    raise UnsupportedError(f"The target {target.name} has no scheme `{name}`. {way_out}")


def all_nodes(graph: Graph) -> Iterator[Node]:
    """A graph's nodes, with those of its loops."""
    for node in graph:
        yield node
        if node.body:
            yield from all_nodes(node.body)


class Precisions:
    """The model's scheme, and the user's exceptions to it. None stands for float."""

    def __init__(self, target: Target, options: Quantize) -> None:
        has_integer_io = options.io not in (None, "float")
        self.default = find_scheme(target, options.scheme, has_integer_io)
        self._exceptions = {
            key: None if name == "float" else find_scheme(target, name, has_integer_io)
            for key, name in options.precision.items()
        }

    def of(self, node: Node) -> Scheme | None:
        if Precision.FLOAT32 in node.precision:
            return None
        if key := self._last_match(node):
            scheme = self._exceptions[key]
        else:
            stays_float = self.default.policy.result_type(node) == torch.float32
            scheme = None if stays_float else self.default
        return scheme if scheme and scheme.policy.route(node) else None

    def is_exception(self, node: Node) -> bool:
        return self._last_match(node) is not None

    def check_keys(self, graphs: list[Graph]) -> None:
        """A key that names nothing is most likely misspelt, and must not pass in silence."""
        nodes = [node for graph in graphs for node in all_nodes(graph)]
        for key in self._exceptions:
            if not any(_matches(key, node) for node in nodes):
                names = sorted({name for node in nodes for name in _names(node) if name})
                close = difflib.get_close_matches(str(key), names, n=5, cutoff=0.3) or names[:5]
                raise LowerdeckError(
                    f"`precision` names `{key}`, which is no module path or operator of the "
                    "compiled model; a batch norm, for one, is folded into the layer before it. "
                    f"The nearest names are: {', '.join(close)}."
                )

    def _last_match(self, node: Node) -> str | None:
        return next((key for key in reversed(self._exceptions) if _matches(key, node)), None)


def _names(node: Node) -> list[str]:
    """The operator in the IR and in PyTorch, and each module around it."""
    path = node.origin.module.split(".")
    modules = [".".join(path[: depth + 1]) for depth in range(len(path))]
    operator = [node.op.name, node.op.qualified_name, node.origin.op.removesuffix("_")]
    return [*operator, *modules, own_name(node)]


def own_name(node: Node) -> str:
    """`module:operator` names a module's own calls of one operator, and none of its children's."""
    return f"{node.origin.module}:{node.origin.op}"


def _matches(key: str, node: Node) -> bool:
    return any(name and fnmatchcase(name, str(key)) for name in _names(node))
