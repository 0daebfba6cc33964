"""Gives each node its scheme: the model's, or the one that the user's `precision` names for it."""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

import torch

from lowerdeck.backend import Scheme, Target
from lowerdeck.errors import LowerdeckError, UnsupportedError
from lowerdeck.ir import Graph, Node, Precision
from lowerdeck.quantize.options import Quantize


class LayerSchemes:
    """The model's scheme, and the user's exceptions to it for some layers."""

    def __init__(self, target: Target, options: Quantize) -> None:
        self._target, self._has_integer_io = target, options.io not in (None, "float")
        self.default = _find_scheme(target, options.scheme, self._has_integer_io)
        self._exceptions = {key: self._named(name) for key, name in options.precision.items()}
        self.available = [
            _find_scheme(target, x.name, self._has_integer_io) for x in target.schemes
        ]
        self.raised: dict[Node, Scheme] = {}
        """The finer schemes that layers have been given because of outliers."""
        self.mended: dict[Node, Scheme | None] = {}
        """The nodes that a mend has given another scheme, or with None, has left in float."""

    @property
    def finer(self) -> list[Scheme]:
        """The target's integer schemes that round less than the default, the cheapest first."""
        weights, activations = least = _fineness(self.default)
        found = [
            scheme
            for scheme in self.available
            if not scheme.weights[0].dtype.is_floating_point
            and (fineness := _fineness(scheme)) != least
            and fineness[0] >= weights
            and fineness[1] >= activations
        ]
        return sorted(found, key=_fineness)

    def raise_nodes(self, names: Mapping[Node, str]) -> None:
        """Give each node the scheme of that name, or `float`, unless the user has chosen for it."""
        chosen = (node for node in names if not self.is_named_by_user(node))
        self.mended |= {node: self._named(names[node]) for node in chosen}

    def scheme_for(self, node: Node) -> Scheme | None:
        """Return the scheme under which a node may be quantized, or None if it stays float."""
        if Precision.FLOAT32 in node.precision:
            return None
        if key := self._last_matching_key(node):
            scheme = self._exceptions[key]
        else:
            stays_float = self.default.policy.result_type(node) == torch.float32
            scheme = self.mended.get(node, self.raised.get(node, self.default))
            scheme = None if stays_float else scheme
        return scheme if scheme and scheme.policy.route(node) else None

    def is_named_by_user(self, node: Node) -> bool:
        """Return whether a key of the user's `precision` matches the node."""
        return self._last_matching_key(node) is not None

    def check_keys(self, graphs: list[Graph]) -> None:
        """Raise for a key of `precision` that matches no node, since it is most likely misspelt."""
        nodes = [node for graph in graphs for node in graph]
        for key in self._exceptions:
            if not any(_matches(key, node) for node in nodes):
                names = sorted({name for node in nodes for name in _names(node) if name})
                close = difflib.get_close_matches(str(key), names, n=5, cutoff=0.3) or names[:5]
                raise LowerdeckError(
                    f"`precision` names `{key}`, which is no module path or operator of the "
                    "compiled model. Some modules leave no operator: a batch norm is folded into "
                    f"the layer before it. The nearest names are: {', '.join(close)}."
                )

    def _named(self, name: str) -> Scheme | None:
        return None if name == "float" else _find_scheme(self._target, name, self._has_integer_io)

    def _last_matching_key(self, node: Node) -> str | None:
        return next((key for key in reversed(self._exceptions) if _matches(key, node)), None)


def call_key(node: Node) -> str:
    """Return `module:operator`, the key for a module's own calls of an operator.

    Unlike the module's path, it does not match the calls that the module's children make.
    """
    return f"{node.origin.module}:{node.origin.op}"


def _fineness(scheme: Scheme) -> tuple[int, int]:
    """Return how many bits a scheme's weights have, and how many its activations are worth."""
    # A range for each row makes 8 bits go further, and activations with no scheme are float32.
    activations = 8 * scheme.activations.itemsize if scheme.activations else 32
    return scheme.weights[0].width, 9 if scheme.is_dynamic else activations


def _find_scheme(target: Target, name: str, has_integer_io: bool) -> Scheme:
    for scheme in target.schemes:
        if scheme.name == name:
            policy = scheme.policy.for_integer_io if has_integer_io else None
            return replace(scheme, policy=policy) if policy else scheme
    known = ", ".join(scheme.name for scheme in target.schemes)
    advice = f"Its schemes are: {known}." if known else "It has none: leave `quantize` out."
    raise UnsupportedError(f"The target {target.name} has no scheme `{name}`. {advice}")


def _names(node: Node) -> list[str]:
    """Return the names that match a node in `precision`: its operator's and its modules'."""
    path = node.origin.module.split(".")
    modules = [".".join(path[: depth + 1]) for depth in range(len(path))]
    operator = [node.op.name, node.op.qualified_name, node.origin.op.removesuffix("_")]
    return [*operator, *modules, call_key(node)]


def _matches(key: str, node: Node) -> bool:
    return any(name and fnmatchcase(name, str(key)) for name in _names(node))
