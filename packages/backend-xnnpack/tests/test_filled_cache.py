"""Attention over a key/value cache reads only up to the last position that the mask allows."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import testing

CONTEXT, DEPTH = 512, 64
VIEW = "aten::empty.out"


class Cached(nn.Module):
    """Attention over a cache that starts out random, so that reading the wrong part shows."""

    def __init__(self, key_heads=2, context=CONTEXT, batch=1):
        super().__init__()
        self.register_buffer("keys", randn(batch, key_heads, context, DEPTH))
        self.register_buffer("values", randn(batch, key_heads, context, DEPTH // 2))
        self.out = nn.Linear(DEPTH // 2, 32)

    def forward(self, query, positions, mask):
        new = query[:, : self.keys.shape[1]]
        self.keys.index_copy_(2, positions, new)
        self.values.index_copy_(2, positions, new[..., : DEPTH // 2] * 2)
        attended = F.scaled_dot_product_attention(
            query, self.keys, self.values, mask, enable_gqa=True
        )
        return self.out(attended)


def causal_call(start, rows=1, context=CONTEXT, batch=1):
    positions = torch.arange(start, start + rows)
    return randn(batch, 6, rows, DEPTH), positions, torch.arange(context) <= positions[:, None]


def check(model, calls, **settings):
    program = testing.check(
        model, *calls[0], target="xnnpack", then=calls[1:], fallbacks=None, **settings
    )
    assert {entry.op for entry in program.report.fallbacks} <= {"index_copy_", "cast"}
    return program


@pytest.mark.parametrize(("key_heads", "rows"), [(1, 1), (2, 1), (6, 1), (2, 5), (6, 5)])
def test_lengths_that_grow_and_shrink(key_heads, rows):
    calls = [causal_call(start, rows) for start in (0, 1, 77, CONTEXT - rows, 3)]
    assert check(Cached(key_heads), calls).report.kernel_calls[VIEW] == 2 * key_heads + 3


def test_a_dynamic_number_of_queries():
    rows = torch.export.Dim("rows", max=32)
    calls = [causal_call(*each) for each in ((0, 4), (4, 32), (36, 1), (CONTEXT - 7, 7))]
    program = check(Cached(), calls, dynamic_shapes=({2: rows}, {0: rows}, {0: rows}))
    assert VIEW in program.report.kernel_calls


@pytest.mark.parametrize("hiding", [None, -math.inf, torch.finfo(torch.float32).min, -5.0])
def test_masks_with_holes_and_fully_masked_rows(hiding):
    def masked(visible):
        mask = visible if hiding is None else randn(visible.shape).masked_fill(~visible, hiding)
        return *causal_call(0, 3)[:2], mask

    columns = torch.arange(CONTEXT)
    patterns = [
        (torch.rand(3, CONTEXT) < 0.3) & (columns < 100),
        columns == torch.tensor([[200], [0], [9]]),
        columns < torch.tensor([[5], [0], [9]]),
        torch.zeros(3, CONTEXT, dtype=torch.bool),
    ]
    assert VIEW in check(Cached(), list(map(masked, patterns))).report.kernel_calls


@pytest.mark.parametrize("scheme", ["int8", "dynamic-int8"])
def test_quantized(scheme):
    program = check(Cached(), [causal_call(start) for start in range(6)], quantize=scheme)
    assert VIEW in program.report.kernel_calls


def test_positions_past_the_mask_are_never_read_if_assumed_finite():
    model, call = Cached().eval(), causal_call(20)
    expected = ld.compile(model, call, "xnnpack").run(*call)
    model.values[:, :, 21:] = math.nan
    program = ld.compile(model, call, "xnnpack", options={"assume_finite": True})
    assert torch.equal(program.run(*call), expected)
    assert any("scaled_dot_product" in layer.op for layer in program.profile().layers)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [({"context": 32}, {}), ({"batch": 2}, {}), ({}, {"filled_cache": False})],
    ids=["small", "batched", "turned off"],
)
def test_small_batched_or_opted_out_caches_are_read_whole(sizes, options):
    program = check(Cached(**sizes), [causal_call(9, **sizes)], options=options)
    assert VIEW not in program.report.kernel_calls


@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_a_special_value_past_the_mask_reaches_the_result_until_it_is_overwritten(special):
    query, positions, _ = causal_call(300)
    query[0, 0, 0, 3] = special
    hidden_write = query, positions, causal_call(5)[2]
    calls = [causal_call(4), hidden_write, causal_call(6), causal_call(300), causal_call(7)]
    assert VIEW in check(Cached(), calls).report.kernel_calls


def test_a_nan_in_the_initial_cache_or_the_mask_reaches_the_result():
    model = Cached()
    model.values[0, 1, 400, 2] = math.nan
    check(model, [causal_call(20)])
    query, positions, is_visible = causal_call(20)
    mask = torch.where(is_visible, 0.0, -math.inf)
    mask[0, 400] = math.nan
    check(Cached(), [(query, positions, mask)])


def test_a_nan_that_another_method_writes_reaches_the_result():
    class Loadable(Cached):
        def load(self, values):
            return self.values.copy_(values).sum()

    model, call, values = Loadable().eval(), causal_call(20), randn(1, 2, CONTEXT, DEPTH // 2)
    methods = {"forward": model.forward, "load": model.load}
    program = ld.compile(methods, {"forward": call, "load": (values,)}, "xnnpack")
    assert VIEW in program.report.kernel_calls
    values[0, 0, 400, 0] = math.nan
    program.methods["load"].run(values)
    model.load(values)
    testing.assert_close(program.run(*call), model(*call))


@pytest.mark.parametrize("key_heads", [2, 6])
@pytest.mark.parametrize("mask_shape", [(6, 3), (6, 1), (1, 1)])
def test_a_bias_for_each_head_or_for_all_queries(key_heads, mask_shape):
    def biased(start):
        query, positions, _ = causal_call(start, 3)
        ends = torch.randint(start + 3, (1, *mask_shape, 1))
        bias = randn(1, *mask_shape, CONTEXT).masked_fill(torch.arange(CONTEXT) > ends, -math.inf)
        return query, positions, bias

    assert VIEW in check(Cached(key_heads), list(map(biased, (0, 200, 7)))).report.kernel_calls


class Capped(Cached):
    """Attention that is spelled out, over repeated heads, with a cap on its scores."""

    def __init__(self, returns_weights=False):
        super().__init__()
        self.returns_weights = returns_weights

    def forward(self, query, positions, is_visible):
        self.keys.index_copy_(2, positions, query[:, :2])
        self.values.index_copy_(2, positions, query[:, :2, :, : DEPTH // 2])
        keys, values = (
            x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (self.keys, self.values)
        )
        scores = 2 * (query @ keys.mT / 16).tanh()
        weights = (torch.where(is_visible, 0.0, -math.inf) + scores).softmax(-1)
        return (weights @ values, weights) if self.returns_weights else weights @ values


@pytest.mark.parametrize("returns_weights", [False, True])
def test_attention_that_is_spelled_out(returns_weights):
    rows = torch.export.Dim("rows", max=32)
    calls = [causal_call(*each) for each in ((0, 4), (4, 32), (36, 1), (CONTEXT - 7, 7), (9, 2))]
    # A query that sees no key gives NaN here, unlike in `scaled_dot_product_attention`.
    calls[-1][2][0] = False
    program = testing.check(
        Capped(returns_weights),
        *calls[0],
        target="xnnpack",
        then=calls[1:],
        fallbacks=None,
        dynamic_shapes=({2: rows}, {0: rows}, {0: rows}),
    )
    assert program.report.kernel_calls.get(VIEW) == (None if returns_weights else 7)


LOWEST = torch.finfo(torch.float32).min
BANDS = {
    "causal": lambda keys, at: keys <= at,
    "strict": lambda keys, at: keys + 3 < at,
    "window": lambda keys, at: (keys <= at) & (keys > at - 20),
    "negated": lambda keys, at: ~((keys > at) | (keys <= at - 20)),
    "from the first query on": lambda keys, at: (keys >= at[:1]) & (keys < at + 2),
}
FILLS = {
    "boolean": lambda visible: visible,
    "infinite": lambda visible: torch.where(visible, 0.0, -math.inf),
    "finite": lambda visible: torch.where(~visible, LOWEST, 0.0),
}


class Banded(nn.Module):
    """A model that makes its own mask, by comparing the keys' indices with its queries' ones."""

    def __init__(self, inner, band, fill):
        super().__init__()
        self.inner, self.band, self.fill = inner, band, fill

    def forward(self, query, positions, at):
        return self.inner(
            query, positions, self.fill(self.band(torch.arange(CONTEXT), at[:, None]))
        )


def check_band(model):
    """Check queries in and beyond the cache, of which some see no key, and return the program."""
    rows = torch.export.Dim("rows", max=8)
    places = [[0, 1, 2, 3], [300], [CONTEXT - 1, 7, 40], [-1, 5], [2**40, 9], [-(2**40)], [8, 9]]
    calls = [(*causal_call(0, len(at))[:2], torch.tensor(at)) for at in places]
    shapes = {2: rows}, {0: rows}, {0: rows}
    return testing.check(
        model, *calls[0], target="xnnpack", then=calls[1:], fallbacks=None, dynamic_shapes=shapes
    )


@pytest.mark.parametrize(
    ("band", "fill"),
    [
        ("negated", "boolean"),
        ("window", "finite"),
        ("causal", "infinite"),
        *(
            pytest.param(band, "boolean", marks=pytest.mark.long)
            for band in BANDS
            if band != "negated"
        ),
    ],
)
def test_causal_and_sliding_masks_are_never_computed_whole(band, fill):
    calls = check_band(Banded(Cached(), BANDS[band], FILLS[fill])).report.kernel_calls
    assert VIEW in calls
    assert not {name for name in calls if name.startswith(("aten::le", "aten::lt", "aten::where"))}


def test_a_query_that_sees_no_key_of_a_band_gives_nan_where_attention_is_spelled_out():
    calls = check_band(Banded(Capped(), BANDS["window"], FILLS["boolean"])).report.kernel_calls
    assert VIEW in calls
    assert "aten::le.Tensor_out" not in calls


@pytest.mark.parametrize(
    ("band", "fill"),
    [
        (lambda keys, at: (keys <= at) | (keys == 400), FILLS["boolean"]),
        (lambda keys, at: keys.flip(0) <= at, FILLS["boolean"]),
        (BANDS["causal"], lambda visible: torch.where(visible, 0.0, -5.0)),
    ],
    ids=["union", "reversed", "weak"],
)
def test_masks_that_only_resemble_a_band(band, fill):
    assert "aten::le.Tensor_out" in check_band(Banded(Cached(), band, fill)).report.kernel_calls
