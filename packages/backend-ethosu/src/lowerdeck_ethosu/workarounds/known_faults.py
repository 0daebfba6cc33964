"""Neighbours that Vela 5.2 compiles to another result than theirs, without a word.

The simulator then disagrees with Arm's reference model. An operator that changes nothing, put
between the two, keeps them apart.
"""

from lowerdeck_ethosu.npus import Npu
from lowerdeck_tosa.api import Tensor, Type

_WRITE_IN_PLACE = ("CONCAT", "PAD", "TILE")
"""Vela lets the operator before these write straight into their result."""
_REDUCTIONS = ("ARGMAX", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_SUM")
_CONVOLUTIONS = ("CONV2D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D")
_WINDOWS = (*_CONVOLUTIONS, "MAX_POOL2D")
_SMALL_WINDOW = 8
_EXTREMES = ("MAX_POOL2D", "REDUCE_MAX", "REDUCE_MIN")
_VIEWS = ("IDENTITY", "RESHAPE")


def before_views(tensor: Tensor) -> Tensor:
    while tensor.operator in _VIEWS:
        tensor = tensor.operands[0]
    return tensor


def can_be_separated(first: Tensor, second: Tensor) -> bool:
    """Constants stay constants, and a convolution's sums exist only on the way to its rescale."""
    is_sum = first.operator in _CONVOLUTIONS or first.type is Type.INT48
    return first.data is None and not is_sum and second.operator not in _VIEWS


def is_miscompiled_pair(first: Tensor, second: Tensor, npu: Npu) -> bool:
    pair = first.operator, second.operator
    return (
        _loses_its_slice(first, second, npu)
        or (first.operator in _REDUCTIONS and second.operator in _WRITE_IN_PLACE)
        or (_rescales_parts(first, npu) and second.operator in _WRITE_IN_PLACE)
        or (first.operator in _EXTREMES and _changes_type(second))
        or (pair == ("RESCALE", "RESCALE") and (first.type, second.type) == (Type.INT8, Type.INT16))
        or (pair == ("TRANSPOSE", "TABLE") and npu.overwrites_tables)
    )


def _rescales_parts(tensor: Tensor, npu: Npu) -> bool:
    """Such a rescale is right alone, but not if its own result is written in place too."""
    if tensor.operator != "RESCALE":
        return False
    whole = before_views(tensor.operands[0])
    if whole.operator == "CONCAT":
        # A reflecting pad joins slices so.
        return npu.family != "u85" and any(
            before_views(x).operator == "SLICE" for x in whole.operands
        )
    return whole.operator in ("PAD", "TILE")


def _changes_type(tensor: Tensor) -> bool:
    """A maximum that takes on such a rescale still saturates as its own type does."""
    if tensor.operator != "RESCALE":
        return False
    is_unsigned = any(tensor.attributes.get(f"{end}_unsigned") for end in ("input", "output"))
    return is_unsigned or tensor.type != tensor.operands[0].type


def _loses_its_slice(first: Tensor, second: Tensor, npu: Npu) -> bool:
    if (first.operator, second.operator) == ("RESCALE", "REDUCE_SUM"):
        # The sum takes on the rescale, and is then next to whatever came before that.
        first = before_views(first.operands[0])
    return first.operator == "SLICE" and (
        second.operator in _REDUCTIONS
        or (second.operator in _WINDOWS and not _is_taken_whole(first, second))
        or (second.operator == "MATMUL" and npu.family != "u85")
    )


def _is_taken_whole(cut: Tensor, window: Tensor) -> bool:
    """Vela cuts up a batch, a dilated window or a large one, and the parts lose the slice."""
    attributes = window.attributes
    if window.operator == "MAX_POOL2D":
        taps = attributes["window"]
    else:
        filters = window.operands[1].shape
        taps = filters[:2] if window.operator == "DEPTHWISE_CONV2D" else filters[1:3]
    is_small = window.operator != "TRANSPOSE_CONV2D" and max(taps) <= _SMALL_WINDOW
    is_dense = set(attributes.get("dilation", (1,))) == {1}
    return is_small and is_dense and window.shape[0] == cut.operands[0].shape[0] == 1


def rescale_at_risk(first: Tensor, second: Tensor, npu: Npu) -> Tensor | None:
    """The one of the two that goes wrong unless Vela fuses it into some arithmetic.

    Left alone, it is rebuilt from other operators, which lose the offsets of the move beside it.
    """
    if first.operator in ("SLICE", *_WRITE_IN_PLACE) and _is_rebuilt(second, npu):
        return second
    return first if second.operator in _WRITE_IN_PLACE and _is_rebuilt(first, npu) else None


def _is_rebuilt(tensor: Tensor, npu: Npu) -> bool:
    if tensor.operator != "RESCALE":
        return False
    operand, multipliers, *_ = tensor.operands
    if before_views(operand).operator in _CONVOLUTIONS:
        return False
    is_wide = Type.INT32 in (tensor.type, operand.type)
    return multipliers.shape != (1,) or (is_wide and npu.family != "u85")
