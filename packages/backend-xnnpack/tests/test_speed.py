"""Speed optimizations: each keeps the result, applies where it helps, and can be turned off."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import testing


def report_of(model, *inputs, **settings):
    return testing.check(model, *inputs, target="xnnpack", **settings).report


def without(option, model, *inputs, **settings):
    return report_of(model, *inputs, options={option: False}, **settings)


def assuming_finite(model, *inputs, **settings):
    """Check with `assume_finite`, without which Winograd avoids layers that infinity can reach."""
    return report_of(model, *inputs, options={"assume_finite": True}, **settings)


def test_winograd_takes_large_convolutions():
    model, x = nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.ReLU()), randn(1, 64, 28, 28)
    fast, direct = assuming_finite(model, x, tolerance=1e-5), without("winograd", model, x)
    assert fast.arithmetic < 0.6 * direct.arithmetic
    assert (fast.delegate_calls, dict(fast.kernel_calls)) == (1, {})
    assert (
        assuming_finite(model, x, optimize="size").file_bytes == direct.file_bytes < fast.file_bytes
    )


def test_winograd_adds_at_most_4_mb_to_a_layer():
    conv, x = nn.Conv2d(512, 512, 3, padding=1), randn(1, 512, 14, 14)
    added = assuming_finite(conv, x).file_bytes - without("winograd", conv, x).file_bytes
    assert 1 << 20 < added <= 4 << 20


@pytest.mark.parametrize(
    "conv",
    [nn.Conv2d(8, 8, 3), nn.Conv2d(64, 64, 3, stride=2), nn.Conv2d(64, 64, 3, groups=2)],
    ids=["small", "strided", "grouped"],
)
def test_winograd_leaves_small_strided_and_grouped_convolutions(conv):
    x = randn(1, conv.in_channels, 28, 28)
    assert assuming_finite(conv, x).arithmetic == without("winograd", conv, x).arithmetic


@pytest.mark.parametrize("seed", range(6))
def test_winograd_at_any_size_padding_and_tile(seed, force_forms):
    pick = random.Random(seed)
    force_forms(lambda site: pick.choice([form for form in site.forms if "winograd" in form]))
    weights = [randn(3, 2, *pick.choice([(3, 3), (3, 3), (1, 3), (3, 2)])) for _ in range(4)]
    sides = [[pick.randint(0, 3) for _ in range(4)] for _ in weights]
    bias = randn(3)

    def model(x):
        pairs = zip(weights, sides, strict=True)
        results = [F.conv2d(F.pad(x, padding), weight, bias) for weight, padding in pairs]
        return results[0].relu(), results[1], results[1].relu(), *results[2:]

    assuming_finite(model, randn(pick.randint(1, 2), 2, pick.randint(3, 9), pick.randint(3, 9)))


def test_winograd_with_a_dynamic_batch():
    conv, batch = nn.Conv2d(64, 64, 3, padding=1), torch.export.Dim("batch", min=1, max=3)
    settings = {"dynamic_shapes": ({0: batch},), "then": [(randn(1, 64, 28, 28),)]}
    report = assuming_finite(conv, randn(2, 64, 28, 28), **settings)
    assert report.arithmetic < 0.6 * 3 * 28 * 28 * conv.weight.numel()


class FirstToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(32, 2, 256, batch_first=True, norm_first=True)

    def forward(self, x):
        return self.block(x)[:, 0]


def test_only_the_kept_token_is_computed():
    model, x = FirstToken(), randn(1, 40, 32)
    assert report_of(model, x).arithmetic < 0.25 * without("slice_early", model, x).arithmetic


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.softmax(-1)[..., :2],
        lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True)[:, 5:7],
        lambda x: F.scaled_dot_product_attention(x, x, x, x[:1])[:, 5:7],
        lambda x: ((y := x.tanh())[:, :2], y[:, 3:4]),
        lambda x: (x.flatten(1) * 2)[:, 3:9],
        lambda x: (x @ x.mT + x[:1, :1])[:, 1],
    ],
)
def test_slices_are_not_moved_past_operators_that_mix_positions(model):
    report_of(model, randn(2, 8, 8))


@pytest.mark.parametrize("mask_heads", [0, 1, 4])
def test_large_attention_goes_head_by_head(mask_heads):
    def model(query, key, *mask):
        return F.scaled_dot_product_attention(
            query, key, key, *mask, is_causal=not mask, enable_gqa=True
        )

    masks = [randn(1, mask_heads, 1, 600)] if mask_heads else []
    inputs = randn(1, 4, 600, 8), randn(1, 2, 600, 8), *masks
    split, whole = report_of(model, *inputs), without("split_attention", model, *inputs)
    assert split.memory.scratch_bytes < 0.7 * whole.memory.scratch_bytes


def test_layers_after_an_embedding_are_folded_into_its_table():
    model = nn.Sequential(nn.Embedding(50, 16), nn.LayerNorm(16), nn.Linear(16, 64), nn.Tanh())
    tokens, settings = torch.tensor([[3, 49]]), {"fallbacks": {"embedding"}}
    assert report_of(model, tokens, **settings).arithmetic == 2 * 64
    assert without("fold_lookups", model, tokens, **settings).arithmetic > 2 * 64 * 16
    assert report_of(model, tokens, optimize="size", **settings).arithmetic > 2 * 64 * 16


def test_a_table_that_would_grow_much_is_not_folded():
    model = nn.Sequential(nn.Embedding(5000, 4), nn.Linear(4, 512)).eval()
    assert ld.compile(model, (torch.tensor([3]),), "xnnpack").report.file_bytes < 200_000


def test_recurrent_steps_can_be_unrolled():
    model, x = nn.GRU(4, 8), randn(5, 1, 4)
    assert report_of(model, x).delegate_calls > 5
    assert without("loop_steps", model, x).delegate_calls == 1


def test_folding_the_int8_stem_can_be_turned_off():
    conv, x = nn.Conv2d(3, 8, 3, 2, 1), randn(1, 3, 16, 16)
    folded, plain = (
        report_of(conv, x, quantize="int8"),
        without("fold_stem", conv, x, quantize="int8"),
    )
    assert folded.memory.constant_bytes > plain.memory.constant_bytes


@pytest.mark.parametrize(("steps", "width", "is_shared"), [(1, 16, 1), (5, 16, 1), (5, 600, 0)])
def test_small_gates_share_one_sigmoid(steps, width, is_shared):
    model, x = nn.LSTM(8, width), randn(steps, 1, 8)
    added = report_of(model, x).arithmetic - without("share_gates", model, x).arithmetic
    # The shared sigmoid is also computed, and discarded, for the one gate that uses tanh.
    assert added == is_shared * steps * width
