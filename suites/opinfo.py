"""Samples of PyTorch's OpInfo database, for the operators that inference models use."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from suites.case import Case

FLOWS = ("xnnpack", "tosa", "hifi4", "ethos-u55-128:int8", "ethos-u85-256:int8")
_SAMPLES_PER_OPERATOR = 5

_TENSOR_OPERATORS = """
    add sub rsub mul div.no_rounding_mode div.trunc_rounding div.floor_rounding floor_divide
    remainder fmod pow square sqrt rsqrt reciprocal abs neg sign exp expm1 log log1p log2 log10
    sin cos tan atan atan2 tanh sigmoid erf floor ceil round trunc clamp clamp_min clamp_max
    maximum minimum lerp addcmul nan_to_num logit

    eq ne lt le gt ge logical_and logical_or logical_not isnan isinf where masked_fill

    sum mean prod amax amin argmax argmin max.reduction_with_dim max.reduction_no_dim
    min.reduction_with_dim var std logsumexp linalg.vector_norm any all cumsum topk sort argsort
    softmax log_softmax

    matmul mm bmm addmm baddbmm einsum outer cdist

    view reshape flatten unflatten squeeze unsqueeze permute transpose t movedim expand repeat
    tile repeat_interleave cat stack split split_with_sizes chunk unbind slice select narrow flip
    roll unfold contiguous clone tril triu diagonal meshgrid.variadic_tensors

    index_select gather scatter scatter_add index_put index_add index_copy slice_scatter
    zeros_like ones_like full_like long

    stft fft.rfft fft.irfft
"""
_FUNCTIONS = """
    relu relu6 leaky_relu elu selu gelu silu mish hardswish hardsigmoid hardtanh softplus
    logsigmoid glu normalize cosine_similarity scaled_dot_product_attention

    avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d max_pool3d adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_max_pool2d

    pad.constant pad.reflect pad.replicate pad.circular interpolate.nearest interpolate.linear
    interpolate.bilinear interpolate.bicubic pixel_shuffle pixel_unshuffle unfold grid_sample
"""
_LAYERS = """
    linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d prelu
    batch_norm layer_norm group_norm instance_norm rms_norm
"""
_WITH_WEIGHTS = [f"nn.functional.{name}" for name in _LAYERS.split()]
OPERATORS = [
    *_TENSOR_OPERATORS.split(),
    *(f"nn.functional.{name}" for name in (*_FUNCTIONS.split(), "embedding")),
    *_WITH_WEIGHTS,
]


class _Call(torch.nn.Module):
    """A model that calls one operator, and returns a complex result as pairs of floats.

    With `holds_weights` only the first tensor is an input, and the others are constants.
    """

    def __init__(self, operator: Callable[..., Any], sample: Any, holds_weights: bool) -> None:
        super().__init__()
        self.operator = operator
        self.leaves, self.structure = pytree.tree_flatten(
            ((sample.input, *sample.args), sample.kwargs), is_leaf=lambda x: type(x) is torch.Size
        )
        tensors = [i for i, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]
        self.input_indices = tensors[:1] if holds_weights else tensors

    def examples(self) -> tuple[torch.Tensor, ...]:
        return tuple(self.leaves[index] for index in self.input_indices)

    def forward(self, *inputs: torch.Tensor) -> Any:
        given = dict(zip(self.input_indices, inputs, strict=True))
        leaves = [given.get(index, leaf) for index, leaf in enumerate(self.leaves)]
        args, kwargs = pytree.tree_unflatten(leaves, self.structure)
        results = pytree.tree_leaves(self.operator(*args, **kwargs))
        return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]


def _trains(name: str, sample: Any) -> bool:
    """Return whether a sample applies dropout, or updates running statistics or weights."""
    options = sample.kwargs
    learns = options.get("training") or options.get("use_input_stats", "instance_norm" in name)
    statistics = options.get("running_mean", sample.args[0] if sample.args else None)
    return bool(
        options.get("dropout_p") or options.get("max_norm") or (learns and statistics is not None)
    )


def _spread(count: int, wanted: int) -> list[int]:
    """Return up to `wanted` evenly spaced indices below `count`, with the first and the last."""
    return sorted({round(i * (count - 1) / (wanted - 1)) for i in range(wanted)})


def cases() -> Iterator[Case]:
    # Imported here, since building the database takes seconds.
    from torch.testing._internal.common_methods_invocations import op_db

    database = {info.full_name: info for info in op_db}
    for name in OPERATORS:
        info = database[name]
        torch.manual_seed(0)
        samples = [
            each for each in info.sample_inputs("cpu", torch.float32) if not _trains(name, each)
        ]
        for turn, index in enumerate(_spread(len(samples), _SAMPLES_PER_OPERATOR)):
            holds_weights = name in _WITH_WEIGHTS and turn % 2 == 0
            model = _Call(info.op, samples[index], holds_weights)
            yield Case(f"{name.replace('nn.functional', 'F')}[{index}]", model, [model.examples()])
