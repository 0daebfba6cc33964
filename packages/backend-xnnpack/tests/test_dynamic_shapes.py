"""Models with dynamic sizes, each run at several sizes within its bounds."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

LENGTH = Dim("length", min=4, max=40)
BATCH = Dim("batch", min=1, max=5)


def across_lengths(check, model, shape, axis, lengths=(9, 40, 4, 17), dim=LENGTH, **options):
    first, *others = ((randn(*shape[:axis], length, *shape[axis + 1 :]),) for length in lengths)
    return check(model, *first, dynamic_shapes=({axis: dim},), then=others, **options)


def test_strided_convolutions_and_a_mean_over_time(check):
    model = nn.Sequential(
        nn.Conv1d(3, 4, 3, 2, 1),
        nn.ReLU(),
        nn.Conv1d(4, 4, 3, 2, 1),
        nn.ConvTranspose1d(4, 2, 4, 2, 1),
        nn.AdaptiveAvgPool1d(1),
    )
    across_lengths(check, model, (2, 3, 0), 2, (21, 40, 12), Dim("length", min=12, max=40))


def test_batch_height_and_width(check):
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1),
        nn.BatchNorm2d(4),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2),
        nn.GroupNorm(2, 4),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 2),
    )
    shapes = ({0: BATCH, 2: Dim("height", min=16, max=40), 3: Dim("width", min=16, max=30)},)
    others = [(randn(5, 3, 40, 30),), (randn(1, 3, 17, 23),)]
    check(model, randn(2, 3, 20, 18), dynamic_shapes=shapes, then=others)


def test_transformer_layer_with_dynamic_batch_and_length(check):
    layer = nn.TransformerEncoderLayer(16, 4, 32, batch_first=True)
    others = [(randn(5, 40, 16),), (randn(1, 4, 16),)]
    check(layer, randn(2, 6, 16), dynamic_shapes=({0: BATCH, 1: LENGTH},), then=others)


def test_causal_attention(check):
    def model(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    across_lengths(check, model, (1, 2, 0, 8), 2, fallbacks=["iota", "cast"])


def test_lstm_with_a_dynamic_batch(check):
    across_lengths(check, nn.LSTM(3, 4), (5, 0, 3), 1, fallbacks=["broadcast"])


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x[:, -1] + x[:, 0],
        lambda x: x[:, 1:] - x[:, :-1],
        lambda x: x[:, ::2].flip(1),
        lambda x: x.sum(1) / x.shape[1] ** 0.5,
        lambda x: x.amax(1) + x.var(1),
        lambda x: x + torch.arange(x.shape[1])[:, None],
        lambda x: torch.cat([x, x.new_ones(2, x.shape[1] // 2, 3)], 1).cumsum(1),
        lambda x: F.pad(x, (0, 0, 1, 2), mode="reflect").roll(2, 1),
        lambda x: (x @ x.mT).tril().log_softmax(1),
        lambda x: F.interpolate(x.mT, scale_factor=2.0, mode="linear"),
        lambda x: (x.repeat(1, 2, 1), x.shape[1] * 3 + 1),
    ],
)
def test_size_arithmetic_at_run_time(check, model):
    across_lengths(check, model, (2, 0, 3), 1, fallbacks=None)


def test_sums_of_whole_numbers_over_a_dynamic_axis_are_exact(check):
    first, *others = ((torch.randint(9, (3, length, 7)).float(),) for length in (7, 37, 21))
    check(
        lambda x: (x.sum(1), x.sum((1, 2))),
        *first,
        dynamic_shapes=({1: LENGTH},),
        then=others,
        fallbacks=["broadcast"],
        tolerance=0,
    )


def test_derived_dimensions(check):
    half = Dim("half", min=2, max=8)

    def model(x):
        return x[1:].view(-1, 2).sum(1) * (x.shape[0] // 2)

    across_lengths(check, model, (0,), 0, (7, 17, 5), 2 * half + 1, fallbacks=None)


def test_channels_last_input_and_output(check):
    def image(height):
        return randn(2, 3, height, 5).to(memory_format=torch.channels_last)

    check(nn.Conv2d(3, 4, 2), image(9), dynamic_shapes=({2: LENGTH},), then=[(image(40),)])
