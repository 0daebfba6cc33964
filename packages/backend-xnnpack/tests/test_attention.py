"""Scaled dot-product attention with every kind of mask and grouping of heads."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import lowerdeck as ld

attend = F.scaled_dot_product_attention


def operands(heads=4, key_heads=4, queries=5, keys=7):
    return randn(2, heads, queries, 8), randn(2, key_heads, keys, 8), randn(2, key_heads, keys, 6)


@pytest.mark.parametrize("key_heads", [4, 2, 1])
@pytest.mark.parametrize("causal", [False, True])
def test_plain_causal_and_grouped(check, key_heads, causal):
    def model(q, k, v):
        return attend(q, k, v, is_causal=causal, scale=0.3, enable_gqa=True)

    check(model, *operands(key_heads=key_heads))


def test_without_batch_or_heads(check):
    check(attend, randn(5, 8), randn(7, 8), randn(7, 6))


@pytest.mark.parametrize("shape", [(5, 7), (2, 1, 1, 7), (2, 4, 5, 7), (5, 1)])
def test_boolean_mask_with_fully_masked_rows(check, shape):
    mask = torch.rand(shape) > 0.4
    mask[0] = False

    def model(q, k, v, mask):
        return attend(q, k, v, mask, enable_gqa=True)

    program = check(model, *operands(key_heads=2), mask, fallbacks=["cast"])
    fully_masked = ~mask.expand(2, 4, 5, 7).any(-1)
    assert not program.run(*operands(key_heads=2), mask)[fully_masked].any()


def test_additive_mask_with_fully_masked_rows(check):
    mask = randn(5, 7)
    mask[0], mask[1], mask[2, :4] = -torch.inf, torch.finfo(torch.float32).min, -torch.inf
    check(attend, *operands(), mask)


def test_constant_mask_needs_no_kernel(check):
    mask = torch.ones(5, 7, dtype=torch.bool).tril(-1)
    check(lambda q, k, v: attend(q, k, v, mask), *operands())


def test_a_shared_mask_is_prepared_once(check):
    def model(q, k, v, mask):
        for _ in range(3):
            q = attend(q, k, v, mask)
        return q

    q, k, _ = operands()
    program = check(model, q, k, k + 1, torch.rand(5, 7) > 0.3, fallbacks=["cast"])
    assert program.report.kernel_calls == {"aten::_to_copy.out": 1}


def test_repeated_key_heads_are_not_copied(check):
    def repeated(x):
        return x[:, :, None].expand(-1, -1, 8, -1, -1).flatten(1, 2)

    q, k, v = operands(heads=16, key_heads=2, queries=1, keys=64)
    program = check(lambda q, k, v: attend(q, repeated(k), repeated(v)), q, k, v)
    assert program.report.memory.scratch_bytes < 8 * k.nbytes


def test_multihead_attention_with_padding(check):
    layer = torch.nn.MultiheadAttention(16, 4, batch_first=True).eval()
    padding = torch.arange(5) >= torch.tensor([[5], [3]])

    def model(x, padding):
        return layer(x, x, x, key_padding_mask=padding, need_weights=False)[0]

    check(model, randn(2, 5, 16), padding, fallbacks=["masked_fill_"])


def test_a_mask_and_causality_together_can_mask_a_whole_row(check):
    q, k, _ = operands()
    padding = (torch.arange(7) >= 2).expand(5, 7)
    refusal = pytest.raises(ld.LowerdeckError, match="attn_mask should not be set when is_causal")
    with refusal if torch.__version__ >= "2.16" else contextlib.nullcontext():
        check(lambda q, k: attend(q, k, k, padding, is_causal=True), q, k)
