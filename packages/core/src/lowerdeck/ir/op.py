"""What defines an operator: its attributes, type rule, reference semantics and traits."""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lowerdeck.errors import InvalidGraphError
from lowerdeck.ir.types import TensorType

if TYPE_CHECKING:
    from lowerdeck.ir.graph import Node

_CORE_MODULE = "lowerdeck.ir"
_SEQUENCES = (list, tuple, range)


class Trait(enum.Flag):
    """A property of an operator that shared passes rely on. Combine traits with `|`."""

    NONE = 0
    ELEMENTWISE = enum.auto()
    """Each result element depends on the same position in each operand, after broadcasting."""
    MOVEMENT = enum.auto()
    """The operator moves elements and does no arithmetic."""
    REDUCTION = enum.auto()
    """The operator collapses the axes in `attrs.axes` to size 1."""
    STORED = enum.auto()
    """The type rule and the reference see a quantized tensor as raw integers, not as floats."""
    EFFECT = enum.auto()
    """The operator must run even if nothing reads its result, so it is never erased as unused."""
    CONTROL_FLOW = enum.auto()
    """The operator is a branch or a loop. Its last operands are the inputs of each nested graph,
    whose nodes are quantized, legalized and partitioned as those of any other graph.
    """


class Attrs:
    """A node's compile-time arguments, read as `node.attrs.stride`."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.__dict__.update({name: _frozen(value) for name, value in values.items()})

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def key(self) -> Hashable:
        """Return a value that is equal for two nodes exactly when their attributes are."""
        # `repr` tells 0.0 from -0.0 and 1 from 1.0, which `==` does not.
        return tuple((name, value, repr(value)) for name, value in sorted(vars(self).items()))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, _SEQUENCES) else value


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """An operator of the IR. Compare operators by identity: two plugins may use the same name.

    The type rule `infer` and the semantics `reference` take the operands, and then the attributes
    by keyword.
    """

    name: str
    """The name without its namespace, such as `blur`."""
    summary: str
    infer: Callable[..., TensorType | Sequence[TensorType]]
    reference: Callable[..., Any]
    traits: Trait = Trait.NONE
    steps_per_element: Callable[[Node], int] | None = None
    """Multiply-accumulates or comparisons per result element, where there are more than one."""
    module: str = _CORE_MODULE
    """The Python module that defines the operator."""

    @functools.cached_property
    def qualified_name(self) -> str:
        """The unique name: `conv` for an operator of core, `lowerdeck_blur.blur` for a plugin's."""
        return _qualified(self.name, self.module)

    def __repr__(self) -> str:
        return self.qualified_name


REGISTRY: dict[str, Op] = {}
"""Every operator defined so far, by its qualified name."""


def _qualified(name: str, module: str) -> str:
    """Prefix a name with the package that contains `module`, unless that is core's IR."""
    if f"{module}.".startswith(f"{_CORE_MODULE}."):
        return name
    package, *inner = module.split(".")
    # Several distributions may share a namespace package, which has no file, and `lowerdeck`.
    while inner and (package == "lowerdeck" or not _has_file(package)):
        package += f".{inner.pop(0)}"
    return f"{package}.{name}"


def _has_file(module: str) -> bool:
    return getattr(sys.modules.get(module), "__file__", None) is not None


def calling_module() -> str:
    """Return the name of the module whose code called the function that calls this one."""
    return str(sys._getframe(2).f_globals.get("__name__", "__main__"))


def find_operator(name: str, module: str) -> Op:
    """Resolve a name for code in `module`: in its own package, in core, then in other plugins."""
    if op := REGISTRY.get(_qualified(name, module)) or REGISTRY.get(name):
        return op
    candidates = [op for op in REGISTRY.values() if op.name == name]
    if not candidates:
        raise AttributeError(f"There is no operator `{name}`.")
    if len(candidates) > 1:
        raise AttributeError(
            f"`{name}` may mean {' or '.join(sorted(map(repr, candidates)))}. Import the operator "
            "that you mean, and pass it to `Builder.apply`."
        )
    return candidates[0]


def define(
    name: str,
    summary: str,
    infer: Callable[..., TensorType | Sequence[TensorType]],
    reference: Callable[..., Any],
    traits: Trait = Trait.NONE,
    steps_per_element: Callable[[Node], int] | None = None,
    module: str = _CORE_MODULE,
) -> Op:
    """Add an operator to the IR. Builders then offer it as a method of that name."""
    op = Op(name, summary, infer, reference, traits, steps_per_element, module)
    earlier = REGISTRY.get(op.qualified_name, op)
    # Python runs a module again if its first import failed, and a notebook runs a cell again.
    require(earlier.module == module, f"{earlier.module} already defines the operator {op}")
    REGISTRY[op.qualified_name] = op
    return op


def operator(
    infer: Callable[..., TensorType | Sequence[TensorType]],
    traits: Trait = Trait.NONE,
    steps_per_element: Callable[[Node], int] | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Define an operator from the decorated function, which computes it with torch.

    The function gives the operator its name and summary, and `infer` is its type rule. The
    operator's namespace is the package that defines it, so any name is free. Within that package,
    `builder.name(...)` applies this operator, unless `Builder` has a helper of the same name.
    `builder.apply(op, ...)` works everywhere.
    """
    module = calling_module()

    def decorate(reference: Callable[..., Any]) -> Op:
        name, summary = reference.__name__, (reference.__doc__ or "").strip().partition("\n")[0]
        return define(name, summary, infer, reference, traits, steps_per_element, module)

    return decorate


def require(condition: bool, problem: str) -> None:
    """Raise an `InvalidGraphError` that states `problem`, unless `condition` holds."""
    if not condition:
        raise InvalidGraphError(problem)
