"""Sizes that depend on data: masks, `nonzero`, `.item()` and counts, on the stock runtime."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import lowerdeck as ld
from lowerdeck import testing
from lowerdeck.ir.ops import CheckFailedError

ROWS, WIDTH = 8, 6
COUNTS = [(3, 4), (0, 2), (ROWS, ROWS), (1, 0), (0, 0), (5, 1), (1, 1)]
"""How many rows each call selects by its first and by its second mask."""
COMPUTING_KERNELS = ("addmm", "bmm", "convolution", "_softmax", "native_layer_norm")


def long(name):
    return pytest.param(name, marks=pytest.mark.long)


def inputs(count, other=0, rows=ROWS):
    """Return rows whose first column is positive `count` times, and their second `other` times."""
    x = torch.randn(rows, WIDTH)
    for column, positives in enumerate((count, other)):
        signs = torch.where(torch.randperm(rows) < positives, 1, -1)
        x[:, column] = signs * (x[:, column].abs() + 0.1)
    return (x,)


class Selecting(nn.Module):
    """Applies a function to some layers, the rows, and the mask of their first column."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.batch_norm = nn.BatchNorm1d(WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True)
        self.crops = nn.Sequential(
            nn.Conv2d(1, 4, 2, padding=1),
            nn.ReLU(),
            nn.ConvTranspose2d(4, 2, 2, 2),
            nn.MaxPool2d(2),
        )
        self.register_buffer("fixed", torch.tensor([1, 0, 2, 1, 1, 0, 3, 1]))
        self.eval()

    def forward(self, x):
        return self.function(self, x, x[:, 0] > 0)


def check_all_counts(function, **options):
    first, *others = (inputs(*counts) for counts in COUNTS)
    options = {"target": "xnnpack", "fallbacks": None, "then": others} | options
    program = testing.check(Selecting(function), *first, **options)
    kernels = {name.removeprefix("aten::").split(".")[0] for name in program.report.kernel_calls}
    assert kernels.isdisjoint(COMPUTING_KERNELS)
    return program


def rewritten_in_parts(m, x, mask):
    y = x.clone()
    y[mask] = m.linear(x[mask])
    y[mask, 2] += x[mask, 3]
    y[y > 0] = y[y > 0].sqrt()
    y.T[2:4, mask] = x.T[:2, mask] * 2
    return y


def routed_by_where(m, x, mask):
    weights, chosen = x[:, :3].softmax(-1).topk(2)
    result, routes = torch.zeros_like(x), F.one_hot(chosen, 3).permute(2, 1, 0)
    for expert, route in zip(m.experts, routes, strict=True):
        ranks, tokens = torch.where(route)
        result.index_add_(0, tokens, expert(x[tokens]) * weights[tokens, ranks, None])
    return result


def routed_by_split(m, x, mask):
    chosen = x[:, :3].argmax(1)
    parts = x[chosen.argsort(stable=True)].split(chosen.bincount(minlength=3)[:3].tolist())
    return torch.cat([expert(part) for expert, part in zip(m.experts, parts, strict=True)])


def best_detections(m, x, mask):
    kept = x[mask]
    scores, order = kept[:, 1].sort(descending=True)
    return kept[order][:3], scores[:3], kept[:, 2:].argmax(1)


def padded_to_the_bound(m, x, mask):
    kept = m.linear(x[mask])
    return torch.cat([kept, kept.new_zeros(ROWS - kept.shape[0], WIDTH)]) * 2


def sliced_by_item(m, x, mask):
    n = mask.sum().item()
    return m.linear(x[:n]), x[n:], x[:-n], x[1:n:2], x.topk(n, 0)


SELECTIONS = {
    "any_axes": lambda m, x, mask: (x[mask, :4], x.T[:, mask], x[x > 1], x[None][:, x > 1]),
    "coordinates": lambda m, x, mask: (
        (x * mask[:, None]).nonzero(),
        torch.argwhere(mask),
        *torch.where(mask),
        *(x * mask[:, None]).nonzero(as_tuple=True),
        mask.nonzero_static(size=3),
    ),
    "select_and_scatter": lambda m, x, mask: (
        x.masked_select(mask[:, None]),
        x.masked_scatter(mask[:, None], m.linear(x[mask])),
    ),
    "rewritten": rewritten_in_parts,
    "item": sliced_by_item,
    "repeats": lambda m, x, mask: x.repeat_interleave(mask.long() * 2, 0),
    "unique": lambda m, x, mask: (
        *x[mask].round().unique(return_inverse=True, return_counts=True),
        *mask.long().unique_consecutive(return_counts=True),
    ),
    "reductions": lambda m, x, mask: (
        *(f(x[mask], axis) for f in (torch.sum, torch.mean, torch.var) for axis in (0, 1)),
        (x[mask] > 1).any(),
        (x[mask] > 1).all(0),
        (x[mask] > 1).any(1),
        x[mask].cumsum(0),
    ),
    "softmax": lambda m, x, mask: [
        f(x[mask], axis) for f in (F.softmax, F.log_softmax) for axis in (0, 1)
    ],
    "two_masks": lambda m, x, mask: (
        m.linear(torch.cat([x[mask], x[x[:, 1] > 0]])),
        x[mask] @ x[x[:, 1] > 0].T,
        x[mask].T @ x[mask],
        x[mask][x[mask, 1] > 0],
    ),
    "layers": lambda m, x, mask: F.gelu(m.batch_norm(m.norm(m.linear(x[mask])))),
    "crops": lambda m, x, mask: m.crops(x[mask].view(-1, 1, 2, 3)),
    "pruned_tokens": lambda m, x, mask: m.block(x[None][:, mask]),
    "detections": best_detections,
    "experts": routed_by_where,
    "sorted_experts": routed_by_split,
    "padded": padded_to_the_bound,
    "moved": lambda m, x, mask: (
        x[mask].flip(0),
        x[mask].roll(1, 0),
        x[mask][1:],
        x[mask][-2:],
        F.pad(x[mask], (1, 1, 1, 0)),
    ),
    "count": lambda m, x, mask: (x * x[mask].shape[0], x[mask].shape[0]),
}
SLOW = {"pruned_tokens", "sorted_experts", "padded", "moved", "unique", "rewritten", "layers"}


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize("name", [long(name) if name in SLOW else name for name in SELECTIONS])
def test_a_selection_is_right_for_no_row_one_and_all(name):
    check_all_counts(SELECTIONS[name])


@pytest.mark.parametrize("name", ["rewritten", long("item"), long("pruned_tokens")])
def test_a_selection_from_a_dynamic_number_of_rows(name):
    calls = [inputs(count, rows=rows) for count, rows in [(20, 20), (0, 2), (1, 13), (2, 2)]]
    check_all_counts(SELECTIONS[name], then=calls, dynamic_shapes=({0: Dim("n", min=2, max=20)},))


@pytest.mark.parametrize("scheme", ["int8", long("dynamic-int8"), long("fp16")])
@pytest.mark.parametrize("name", ["layers", long("crops"), long("pruned_tokens")])
def test_layers_on_a_selection_are_quantized(name, scheme):
    check_all_counts(SELECTIONS[name], quantize=scheme)


def test_layers_for_which_calibration_selects_nothing_stay_in_float():
    model = Selecting(lambda m, x, mask: (m.experts[0](x), m.linear(x[mask])))
    quantize = ld.Quantize("int8", [inputs(0) for _ in range(8)])
    program = ld.compile(model, inputs(0), "xnnpack", quantize=quantize)
    assert "select fewer than 8 rows" in str(program.report)
    testing.assert_close(program.run(*(x := inputs(5)))[1], model(*x)[1])


def selected_in_a_branch(m, x, mask):
    def rewrite(x, mask):
        return torch.zeros_like(x).index_put([mask], m.linear(x[mask]))

    return torch.cond(x[:, 1].max() > 0, rewrite, lambda x, mask: x * 2, (x, mask))


def branch_on_a_selection(m, x, mask):
    rows = x[mask]
    return torch.cond(rows.shape[0] > 1, m.linear, lambda rows: rows.tanh(), (rows,))


def selected_in_a_loop(m, x, mask):
    def step(count, rows):
        return count + 1, rows + m.linear(rows[rows[:, 0] > 0]).sum(0).tanh()

    return torch.while_loop(lambda count, rows: count < 3, step, (torch.tensor(0), x))[1]


@pytest.mark.parametrize(
    "function",
    [selected_in_a_branch, long(branch_on_a_selection), long(selected_in_a_loop)],
)
def test_selections_with_branches_and_loops(function):
    check_all_counts(function)


def test_a_branch_may_return_its_own_selection():
    def either(m, x, mask):
        return torch.cond((x[:, 1] > 0).any(), lambda: x[mask], lambda: x[~mask])

    first, *others = (inputs(*counts) for counts in COUNTS)
    testing.check(Selecting(either), *first, then=others, target="xnnpack", fallbacks=None)


def test_memory_is_planned_at_the_bound_that_the_model_states():
    def at_most_two(m, x, mask):
        kept = x[mask]
        torch._check(kept.shape[0] <= 2)
        return m.linear(kept)

    model = Selecting(at_most_two)
    program = testing.check(model, *inputs(2), then=[inputs(0)], target="xnnpack", fallbacks=None)
    assert "float32[0..2, 6]" in str(program.report)
    with pytest.raises(CheckFailedError, match=r"at most 2\. At test_data_sizes.py"):
        program.run(*inputs(3))
    testing.assert_close(program.run(*(x := inputs(1))), model(*x))


def test_a_constant_mask_gives_static_shapes():
    program = check_all_counts(
        lambda m, x, mask: (x[m.fixed > 0] * 2, x.repeat_interleave(m.fixed, 0)), fallbacks=()
    )
    assert "float32[6, 6]" in str(program.report)


def test_a_size_without_a_bound_is_refused():
    def ones(m, x, mask):
        return torch.ones(x[0, 0].abs().long().item())

    with pytest.raises(ld.UnsupportedError, match=r"no upper bound(.|\n)*torch\._check\(n <= "):
        ld.compile(Selecting(ones), inputs(3), "xnnpack")


def test_a_bound_on_an_item_is_checked():
    def ones(m, x, mask):
        n = (x[:, 0].sign().sum() + ROWS).long().item()
        torch._check(n >= 0)
        torch._check(n <= 6)
        return x[0] * torch.ones(n, 1)

    model = Selecting(ones)
    program = testing.check(model, *inputs(3), then=[inputs(0)], target="xnnpack", fallbacks=None)
    with pytest.raises(CheckFailedError, match=r"test_data_sizes\.py"):
        program.run(*inputs(4))


def assigned_under_another_mask(m, x, mask):
    y = x.clone()
    y[mask] = x[x[:, 1] > 0]
    return y


@pytest.mark.parametrize(
    ("function", "bad_counts", "message"),
    [
        (lambda m, x, mask: x[mask].max(), (0, 0), "`max` needs at least one element"),
        (lambda m, x, mask: x[mask][0], (0, 0), "must be at least 1"),
        (lambda m, x, mask: x[mask.nonzero().squeeze()], (1, 1), r"as in `squeeze\(1\)`"),
        (lambda m, x, mask: x[mask] + x[x[:, 1] > 0], (2, 3), "assertion of the model failed"),
        (assigned_under_another_mask, (2, 3), "differs from the number assigned"),
    ],
    ids=["max", "first", "squeeze", "sum_of_two", "assignment"],
)
def test_what_export_assumed_about_a_size_is_checked(function, bad_counts, message):
    model = Selecting(function)
    program = testing.check(model, *inputs(3, 3), target="xnnpack", fallbacks=None)
    with pytest.raises(CheckFailedError, match=message):
        program.run(*inputs(*bad_counts))


def test_a_python_branch_on_a_size_is_explained():
    with pytest.raises(ld.LowerdeckError, match="Leave out a test for an empty selection"):
        ld.compile(Selecting(lambda m, x, mask: x if x[mask].numel() else -x), inputs(3), "xnnpack")


def test_a_profile_leaves_out_the_layers_that_are_skipped():
    program = ld.compile(Selecting(lambda m, x, mask: m.linear(x[mask])), inputs(3), "xnnpack")
    assert "Fully Connected" in str(program.profile(*inputs(3)))
    assert "Fully Connected" not in str(program.profile(*inputs(0)))


STEPS = [
    lambda m, rows, x: m.linear(rows).tanh(),
    lambda m, rows, x: m.norm(rows),
    lambda m, rows, x: rows[rows[:, 1] > 0],
    lambda m, rows, x: rows[:3],
    lambda m, rows, x: rows[1:],
    lambda m, rows, x: rows.flip(0),
    lambda m, rows, x: rows.softmax(0),
    lambda m, rows, x: rows.sort(0).values,
    lambda m, rows, x: rows + rows.sum(0),
    lambda m, rows, x: rows * x[0],
    lambda m, rows, x: torch.cat([rows, x[x[:, 1] > 0]]),
    lambda m, rows, x: torch.cat([x[:1], rows]),
    lambda m, rows, x: torch.cat([rows[:, 3:], rows[:, :3]], 1),
    lambda m, rows, x: (x @ rows.T).softmax(1) @ rows,
    lambda m, rows, x: (rows @ rows.T).tanh() @ rows,
    lambda m, rows, x: torch.where(rows > 0, rows, rows.exp()),
    lambda m, rows, x: rows.unflatten(1, (2, 3)).transpose(1, 2).flatten(1),
]


@pytest.mark.parametrize("seed", [*range(2), *map(long, range(2, 40))])
def test_random_steps_on_a_selection(seed):
    steps = random.Random(seed).choices(STEPS, k=5)

    def chain(m, x, mask):
        rows = x[mask]
        for step in steps:
            rows = step(m, rows, x)
        return rows

    check_all_counts(chain)
