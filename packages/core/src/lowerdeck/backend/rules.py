"""Support rules that many targets share."""

from collections.abc import Collection

import torch

from lowerdeck.backend.support import SupportRule, support_rule
from lowerdeck.ir import Node, dtype_name, ops
from lowerdeck.passes import may_receive_infinity


class DataRule(SupportRule):
    """A rule on element types. A backend that reuses another's lowering may substitute its own."""


def data_is(*allowed: torch.dtype) -> SupportRule:
    """Return a rule that the first operand has one of the `allowed` element types."""
    *others, last = map(dtype_name, allowed)

    def check(node: Node) -> str | None:
        dtype = node.inputs[0].dtype
        return None if dtype in allowed else f"it is {dtype_name(dtype)}"

    listed = f"{', '.join(others)} or {last}" if others else last
    return DataRule(f"The data is {listed}.", check)


@support_rule
def sizes_come_from_inputs(node: Node) -> str | None:
    """Sizes follow from the shapes of the model's inputs."""
    if node.op is ops.define_size or any(
        value.type.depends_on_data for value in (*node.inputs, *node.outputs)
    ):
        return (
            "a tensor's values decide one; keep every row, and return the mask or apply it with "
            "`torch.where`, or keep a fixed number with `topk`"
        )
    return None


@support_rule
def shapes_are_static(node: Node) -> str | None:
    """Shapes are static."""
    if finding := sizes_come_from_inputs.check(node):
        return finding
    for value in (*node.inputs, *node.outputs):
        if not value.type.is_static:
            return f"one is {value.type.with_ranges()}; compile without `dynamic_shapes`"
    return None


@support_rule
def quantized_sum_is_static(node: Node) -> str | None:
    """A sum of quantized data has a result of a static shape.

    A kernel may keep the first call's room for its 32-bit sums, which a larger result overruns.
    """
    is_dynamic = node.output.quant and not node.output.type.is_static
    return f"it is {node.output.type.real.with_ranges()}" if is_dynamic else None


def refuses_data_sizes(rules: Collection[SupportRule]) -> bool:
    """Return whether a target's general rules exclude sizes that a tensor's values decide."""
    return shapes_are_static in rules or sizes_come_from_inputs in rules


def rank_at_most(most: int) -> SupportRule:
    """Return a rule that no operand or result has more than `most` axes."""

    def check(node: Node) -> str | None:
        values = node.inputs + node.outputs
        for value in values:
            if len(value.type.shape) > most:
                return f"one has {max(each.rank for each in values)}"
        return None

    return SupportRule(f"Tensors have at most {most} axes.", check)


@support_rule
def sizes_fit_int32(node: Node) -> str | None:
    """Tensors are not empty, and take under 2 GB."""
    for value in (*node.inputs, *node.outputs):
        if value.type.is_static and not 0 < value.type.max_bytes < 2**31:
            return f"one is {value.type}"
    return None


@support_rule
def two_dimensional(node: Node) -> str | None:
    """The operator has two spatial axes."""
    return None if node.output.rank == 4 else f"it has {node.output.rank - 2}"


@support_rule
def constant_weights(node: Node) -> str | None:
    """The weights are a constant."""
    return None if node.inputs[1].is_constant else "they are computed at run time"


@support_rule
def constant_bias(node: Node) -> str | None:
    """The bias is a constant."""
    return None if node.inputs[2].is_constant else "it is computed at run time"


@support_rule
def unit_steps(node: Node) -> str | None:
    """Every step of the slice is 1."""
    return None if set(node.attrs.steps) <= {1} else f"they are {list(node.attrs.steps)}"


@support_rule
def finite_input(node: Node) -> str | None:
    """The input is provably finite, or comes from layers, which turn infinity into NaN.

    This rule is for kernels that treat infinity or NaN differently from PyTorch.
    """
    return "it may hold infinity or NaN" if may_receive_infinity(node.inputs[0]) else None
