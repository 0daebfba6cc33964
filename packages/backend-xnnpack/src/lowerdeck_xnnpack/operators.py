"""IR operators that only this backend has."""

import torch

from lowerdeck.ir import TensorType, operator, with_size


def _argmax_pool_types(x: TensorType) -> tuple[TensorType, TensorType]:
    shape = with_size(x.shape, 2, 1)
    return x.with_shape(shape), TensorType(torch.int64, shape)


@operator(_argmax_pool_types, steps_per_element=lambda node: node.inputs[0].type.max_shape[2])
def argmax_pool(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The maximum along the width of a channels-last image, and its first index.

    The maximum is a result even where only the index is wanted: the runtime crashes if a node
    has a result that neither leaves the delegate nor is read.
    """
    return tuple(x.max(2, keepdim=True))
