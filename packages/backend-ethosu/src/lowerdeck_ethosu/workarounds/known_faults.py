"""Pairs of neighbouring operators that Vela 5.2 silently miscompiles.

For these, the simulator disagrees with Arm's reference model. A no-op between the two operators
keeps Vela from fusing them, and avoids the fault.
"""

from lowerdeck_ethosu.npus import Npu
from lowerdeck_tosa.api import Tensor, Type

_WRITE_IN_PLACE = ("CONCAT", "PAD", "TILE")
"""Operators that Vela fuses away, by having their producer write straight into their result."""
_REDUCTIONS = ("ARGMAX", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_SUM")
_CONVOLUTIONS = ("CONV2D", "DEPTHWISE_CONV2D", "TRANSPOSE_CONV2D")
_WINDOWS = (*_CONVOLUTIONS, "MAX_POOL2D")
_SMALL_WINDOW = 8
_EXTREMES = ("MAX_POOL2D", "REDUCE_MAX", "REDUCE_MIN")
_VIEWS = ("IDENTITY", "RESHAPE")


def before_views(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a reshape or an identity of, or else itself."""
    while tensor.operator in _VIEWS:
        tensor = tensor.operands[0]
    return tensor


def can_be_separated(first: Tensor, second: Tensor) -> bool:
    """Return whether a no-op may go between two operators.

    Constants must stay constants, and a convolution's sums can only be read by its rescale.
    """
    is_sum = first.operator in _CONVOLUTIONS or first.type is Type.INT48
    return first.data is None and not is_sum and second.operator not in _VIEWS


def is_miscompiled_pair(first: Tensor, second: Tensor, npu: Npu) -> bool:
    """Return whether Vela is known to miscompile `second` when it reads `first` directly."""
    pair = first.operator, second.operator
    return (
        _loses_its_slice(first, second, npu)
        or (first.operator in _REDUCTIONS and second.operator in _WRITE_IN_PLACE)
        or (_rescales_assembled_tensor(first, npu) and second.operator in _WRITE_IN_PLACE)
        or (first.operator in _EXTREMES and _changes_type(second))
        or (pair == ("RESCALE", "RESCALE") and (first.type, second.type) == (Type.INT8, Type.INT16))
        or (pair == ("TRANSPOSE", "TABLE") and npu.overwrites_tables)
    )


def _rescales_assembled_tensor(tensor: Tensor, npu: Npu) -> bool:
    """Return whether this is a rescale of a tensor that was written in place.

    Such a rescale is correct alone, but not if its own result is written in place too.
    """
    if tensor.operator != "RESCALE":
        return False
    whole = before_views(tensor.operands[0])
    if whole.operator == "CONCAT":
        # A reflecting pad is such a concatenation of slices.
        return npu.family != "u85" and any(
            before_views(x).operator == "SLICE" for x in whole.operands
        )
    return whole.operator in ("PAD", "TILE")


def _changes_type(tensor: Tensor) -> bool:
    """Return whether this is a rescale to another type or signedness.

    A maximum into which Vela fuses such a rescale still saturates at its own type's limits.
    """
    if tensor.operator != "RESCALE":
        return False
    is_unsigned = any(tensor.attributes.get(f"{side}_unsigned") for side in ("input", "output"))
    return is_unsigned or tensor.type != tensor.operands[0].type


def _loses_its_slice(first: Tensor, second: Tensor, npu: Npu) -> bool:
    """Return whether `first` is a slice that Vela drops when it compiles `second`."""
    if (first.operator, second.operator) == ("RESCALE", "REDUCE_SUM"):
        # Vela fuses the rescale into the sum, which then reads the rescale's operand.
        first = before_views(first.operands[0])
    return first.operator == "SLICE" and (
        second.operator in _REDUCTIONS
        or (second.operator in _WINDOWS and not _is_compiled_whole(first, second))
        or (second.operator == "MATMUL" and npu.family != "u85")
    )


def _is_compiled_whole(slice_: Tensor, window: Tensor) -> bool:
    """Return whether Vela compiles a convolution or pool as one operation.

    It splits one with a batch, a dilation or a large window, and the parts lose the slice.
    """
    attributes = window.attributes
    if window.operator == "MAX_POOL2D":
        taps = attributes["window"]
    else:
        filters = window.operands[1].shape
        taps = filters[:2] if window.operator == "DEPTHWISE_CONV2D" else filters[1:3]
    is_small = window.operator != "TRANSPOSE_CONV2D" and max(taps) <= _SMALL_WINDOW
    is_dense = set(attributes.get("dilation", (1,))) == {1}
    return is_small and is_dense and window.shape[0] == slice_.operands[0].shape[0] == 1


def rescale_at_risk(first: Tensor, second: Tensor, npu: Npu) -> Tensor | None:
    """Return whichever of the two is a rescale that is wrong unless Vela fuses it, if any.

    Vela replaces an unfused rescale of this kind by other operators, which lose the offsets of the
    neighbouring slice, concatenation, pad or tile.
    """
    if first.operator in ("SLICE", *_WRITE_IN_PLACE) and _is_rebuilt(second, npu):
        return second
    return first if second.operator in _WRITE_IN_PLACE and _is_rebuilt(first, npu) else None


def _is_rebuilt(tensor: Tensor, npu: Npu) -> bool:
    """Return whether this is a rescale that Vela replaces by other operators if it is unfused."""
    if tensor.operator != "RESCALE":
        return False
    operand, multipliers, *_ = tensor.operands
    if before_views(operand).operator in _CONVOLUTIONS:
        return False
    has_int32 = Type.INT32 in (tensor.type, operand.type)
    return multipliers.shape != (1,) or (has_int32 and npu.family != "u85")
