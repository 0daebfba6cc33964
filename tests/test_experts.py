"""Mixtures of experts, whose routing changes with the data while every size stays fixed."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim

import lowerdeck as ld
from lowerdeck.testing import as_module, check


class Mixtral(torch.nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.MixtralConfig(
            vocab_size=50,
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            num_key_value_heads=1,
            num_local_experts=4,
            initializer_range=0.2,
            use_cache=False,
        )
        self.model = transformers.MixtralModel(config)

    def forward(self, tokens):
        return self.model(tokens).last_hidden_state


def tokens(count):
    return torch.randint(50, (1, count))


def test_mixtral_is_wholly_in_tosa():
    check(Mixtral(), tokens(6), target="tosa", then=[[tokens(6)]])


def test_mixtral_of_any_length_has_its_arithmetic_in_xnnpack():
    shapes, then = [{1: Dim.DYNAMIC(min=2, max=16)}], [[tokens(2)], [tokens(16)]]
    options = {"dynamic_shapes": shapes, "then": then, "fallbacks": None}
    report = check(Mixtral(), tokens(6), target="xnnpack", **options).report
    assert report.fallback_arithmetic < 0.01 * report.arithmetic


def test_experts_may_have_no_rows():
    # Torch exports its own operator only in bfloat16, in which small whole numbers are exact.
    experts = torch.randint(-3, 4, (3, 8, 8), dtype=torch.bfloat16)
    first, *others = (
        (
            torch.randint(-3, 4, (5, 8), dtype=torch.bfloat16),
            torch.tensor(offsets, dtype=torch.int32),
        )
        for offsets in ([1, 3, 5], [0, 0, 5], [5, 5, 5], [2, 2, 5])
    )

    def route(rows, offsets):
        return F.grouped_mm(rows, experts, offs=offsets)

    check(route, *first, target="xnnpack", then=others, fallbacks=None)


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    target=st.sampled_from(["xnnpack", "tosa"]),
    bins=st.integers(1, 70),
    low=st.sampled_from([0, -1, 0.3]),
    span=st.sampled_from([1, 7, 0.7, 63]),
)
def test_a_histogram_is_exact_at_its_edges(target, bins, low, span):
    edges = torch.linspace(low, low + span, bins + 1)
    x = torch.stack([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1), edges * 2])
    # Subnormal numbers may count as zero.
    x = torch.where(x.abs() < 1e-30, 0, x)
    check(lambda x: x.histc(bins, low, low + span), x, target=target, fallbacks=None, tolerance=0)


def test_a_histogram_over_the_range_of_its_data_is_refused():
    with pytest.raises(ld.UnsupportedError, match="histc"):
        ld.compile(as_module(lambda x: x.histc(4)), (torch.randn(9),), target="xnnpack")
