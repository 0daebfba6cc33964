"""The shared convolution rewrites give the results of the convolution that they replace."""

import pytest
import torch

from lowerdeck.ir import Builder, Graph, TensorType, Value, check_graph, ops, run_graph
from lowerdeck.passes import conv_transpose_by_phases, fold_columns_into_channels, pad_before_conv


def rewritten(build, op, space, window, *, stride, padding, dilation=None, **zero_points):
    """Assert that `build` keeps a layer's exact result, and return the nodes that it leaves."""
    generator = torch.Generator().manual_seed(0)
    dtype = torch.int8 if zero_points else torch.float32
    data, weight, bias = (
        torch.randint(-9, 9, shape, generator=generator).to(dtype)
        for shape in ((2, *space, 3), (4, *window, 3), (4,))
    )
    graph = Graph([Value(TensorType.of(data))])
    b = Builder(graph)
    parameters = b.constant(weight), b.constant(bias.int() if zero_points else bias)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation or (1,) * len(space)}
    layer = b.apply(op, *graph.inputs, *parameters, groups=1, **geometry, **zero_points)
    graph.set_results([layer])
    (expected,) = run_graph(graph, [data])

    graph.set_results([build(b, layer.producer)])
    graph.erase_unused()
    check_graph(graph)
    assert torch.equal(run_graph(graph, [data])[0], expected)
    return list(graph)


STRIDED = [
    pytest.param((8, 8), (3, 3), (2, 2), ((1, 1), (1, 1)), (1, 1), id="a common stem"),
    pytest.param((7, 9), (3, 7), (1, 2), ((0, 0), (3, 3)), (2, 1), id="an odd width"),
    pytest.param((5, 20), (1, 3), (1, 4), ((0, 0), (0, 0)), (1, 1), id="skipped columns"),
    pytest.param((5, 14), (2, 3), (2, 3), ((1, 0), (2, 1)), (1, 2), id="a dilated filter"),
    pytest.param((40,), (10,), (5,), ((2, 0),), (1,), id="a signal"),
]


@pytest.mark.parametrize(("space", "window", "stride", "padding", "dilation"), STRIDED)
@pytest.mark.parametrize("zero_points", [{}, {"zero_point": 5, "weight_zero_point": -3}])
def test_folding_columns_into_channels_leaves_a_stride_of_one(
    space, window, stride, padding, dilation, zero_points
):
    *_, conv = rewritten(
        lambda b, node: fold_columns_into_channels(b, node, **zero_points),
        ops.integer_conv if zero_points else ops.conv,
        space,
        window,
        stride=stride,
        padding=padding,
        dilation=dilation,
        **zero_points,
    )
    assert (conv.attrs.stride[-1], conv.inputs[0].shape[-1]) == (1, 3 * stride[-1])


def test_padding_before_an_integer_convolution_holds_the_zero_point():
    pad, conv = rewritten(
        lambda b, node: pad_before_conv(b, node, zero_point=5),
        ops.integer_conv,
        (2, 2),
        (3, 3),
        stride=(1, 1),
        padding=((3, 0), (1, 4)),
        zero_point=5,
        weight_zero_point=0,
    )
    assert (pad.op, conv.attrs.padding) == (ops.pad, ((0, 0), (0, 0)))


@pytest.mark.parametrize(
    ("window", "stride", "padding"),
    [
        pytest.param((4, 4), (2, 2), ((1, 1), (1, 1)), id="a common upsampling"),
        pytest.param((3, 3), (2, 2), ((1, 0), (0, -1)), id="output padding"),
        pytest.param((1, 5), (1, 3), ((0, 0), (2, 2)), id="one strided axis"),
        pytest.param((2, 1), (3, 2), ((0, 0), (0, 0)), id="a stride longer than the window"),
    ],
)
def test_a_transposed_convolution_by_phases_is_one_convolution(window, stride, padding):
    nodes = rewritten(
        conv_transpose_by_phases.function,
        ops.conv_transpose,
        (4, 5),
        window,
        stride=stride,
        padding=padding,
    )
    assert [node.op for node in nodes if node.arithmetic] == [ops.conv]
