"""Matrix products, norms, reductions and recurrent layers run in the delegate."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn


def randomized(layer):
    for name, tensor in layer.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2.0) if "var" in name else tensor.normal_()
    return layer


@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 1, 3, 2, 2, 5)])
def test_linear(check, shape):
    check(nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 1, bias=False)), randn(shape))


def test_linear_with_computed_weights_and_bias(check):
    check(lambda x, w, b: F.linear(x, w * 2, b), randn(2, 3, 5), randn(7, 5), randn(7))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 4), (4, 5)),
        ((4,), (4,)),
        ((2, 3, 4), (4,)),
        ((4,), (2, 4, 5)),
        ((2, 1, 3, 4), (3, 4, 5)),
    ],
)
def test_matmul_with_either_side_constant(check, left, right):
    a, b = randn(left), randn(right)
    check(lambda x, y: (x @ y, a @ y, x @ b), randn(left), randn(right))


def test_matmul_with_transposed_operands(check):
    check(lambda a, b: (a @ b.mT, a.mT @ b), randn(2, 4, 5), randn(2, 4, 5))


def test_einsum_and_addmm(check):
    def model(a, b, c):
        return torch.einsum("bij,kj->bki", a, b), torch.addmm(c, a[0], b.t(), beta=0.5, alpha=2)

    check(model, randn(2, 3, 4), randn(5, 4), randn(5))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_and_log_softmax(check, axis):
    check(lambda x: (x.softmax(axis), x.log_softmax(axis)), randn(3, 4, 37) * 30)


@pytest.mark.parametrize(
    "layer",
    [
        nn.LayerNorm(5),
        nn.LayerNorm((4, 5), elementwise_affine=False),
        nn.RMSNorm(5),
        nn.GroupNorm(2, 6),
        nn.InstanceNorm2d(6, affine=True),
        nn.BatchNorm2d(6),
        nn.BatchNorm2d(6, track_running_stats=False),
    ],
    ids=str,
)
def test_norms(check, layer):
    check(randomized(layer), randn(2, 6, 4, 5) + 3)


def test_layer_norm_far_from_zero(check):
    check(nn.LayerNorm(384), randn(7, 384) + 100)


@pytest.mark.parametrize("axes", [(0,), (1,), (3,), (2, 3), (1, 2), (0, 2), (0, 1, 2, 3)], ids=str)
def test_reductions(check, axes):
    def model(x):
        return x.sum(axes), x.mean(axes, keepdim=True), x.amax(axes), x.amin(axes), x.var(axes)

    check(model, randn(2, 3, 4, 5))


def test_long_reductions_stay_accurate(check):
    check(lambda x: (x.sum(), x.mean(1), x.mean(0)), torch.rand(2_000_000, 2) + 1)


def test_sums_of_whole_numbers_are_exact(check):
    check(lambda x: (x.sum(), x.sum(0), x.sum(1)), torch.randint(9, (49, 41)).float(), tolerance=0)


def test_vector_norms(check):
    check(lambda x: (F.normalize(x, dim=-1), x.norm(1, 0), x.norm(torch.inf)), randn(3, 8))


@pytest.mark.parametrize("axis", [0, 1, 2, None])
def test_argmax_pool_breaks_ties_as_pytorch(check, axis):
    x = torch.randint(-3, 3, (4, 30, 11)).float()
    check(lambda x: (x.argmax(axis), x.argmin(axis)), x)


def test_max_with_indices(check):
    check(lambda x: tuple(torch.max(x, dim=1)), randn(2, 1000))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("steps", [1, 4, 5])
def test_recurrent_layers(check, kind, steps):
    layer = kind(3, 6, num_layers=2, batch_first=True, bidirectional=True)
    hidden = randn(4, 2, 6)
    check(layer, randn(2, steps, 3), (hidden, randn(4, 2, 6)) if kind is nn.LSTM else hidden)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.LSTM(3, 6, proj_size=2, bias=False), (4, 2, 3)),
        (nn.GRU(3, 6, bias=False), (4, 3)),
        (nn.RNN(3, 6, nonlinearity="relu"), (4, 2, 3)),
        (nn.LSTMCell(3, 6), (2, 3)),
        (nn.GRUCell(3, 6), (2, 3)),
    ],
    ids=str,
)
def test_recurrent_variants(check, layer, shape):
    check(layer, randn(shape))


def test_recurrent_steps_share_one_delegate(check):
    short, long = (check(nn.LSTM(8, 64), randn(steps, 1, 8)).report for steps in (4, 400))
    assert short.delegate_calls > 4
    assert long.file_bytes < 1.2 * short.file_bytes


def test_transformer_layer(check):
    check(nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), randn(2, 5, 16))
