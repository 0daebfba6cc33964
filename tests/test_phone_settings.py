"""Files are right however an app builds the runtime and loads them."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import lowerdeck as ld
from lowerdeck.testing import as_module, assert_close, check
from lowerdeck.testing.checks import SCHEME_TOLERANCES
from phone.process import SOURCES, Settings
from phone.runner import running_on

RUNTIME_SETTINGS = [
    *(
        Settings(weight_cache=cache, shared_workspace=shared)
        for cache, shared in itertools.product((True, False), repeat=2)
    ),
    Settings(thread_pool=True),
    Settings("cortex-a76"),
    Settings("cortex-a53"),
    Settings(release="1.6.0"),
]


class EveryKindOfConstant(nn.Module):
    """A model with constants that XNNPACK packs and constants that it borrows, in a loop too."""

    def __init__(self):
        super().__init__()
        self.conv, self.depthwise = nn.Conv1d(4, 32, 3), nn.Conv1d(32, 32, 3, groups=32)
        self.slope, self.norm = nn.PReLU(32), nn.LayerNorm(32)
        self.gru, self.head = nn.GRU(32, 32, batch_first=True), nn.Linear(32, 32)
        self.register_buffer("positions", randn(6, 32))
        self.register_buffer("experts", randn(2, 32, 32) / 6)
        self.register_buffer("mixing", randn(6, 6) / 2)

    def forward(self, x):
        x = self.depthwise(self.slope(self.conv(x))).transpose(1, 2)
        x = self.gru(self.norm(x + self.positions))[0]
        x = self.mixing @ self.head(x) @ self.experts
        return torch.cat([x + self.head.bias, self.positions.expand(2, 6, 32)]), x.abs().sqrt() + 1


@pytest.fixture(scope="module", params=[None, "int8", "dynamic-int8", "dynamic-int4", "fp16"])
def saved(request, tmp_path_factory):
    """Return a model's files with embedded and separate weights, an input, result and tolerance."""
    torch.manual_seed(0)
    model, x = EveryKindOfConstant().eval().requires_grad_(False), randn(2, 4, 10)
    quantize = request.param and ld.Quantize(request.param, [(x,)])
    paths = [tmp_path_factory.mktemp("constants") / "model.pte" for _ in range(2)]
    for path, is_apart in zip(paths, (False, True), strict=True):
        options = {"separate_weights": is_apart}
        ld.compile(model, (x,), "xnnpack", quantize=quantize, options=options).save(path)
    return paths, x, model(x), SCHEME_TOLERANCES.get(request.param, 1e-4)


@pytest.mark.parametrize("settings", RUNTIME_SETTINGS, ids=str)
def test_constants_outlive_loading(saved, settings, phone_with):
    paths, x, expected, tolerance = saved
    # All modules are open at once, so later ones reuse the first one's packed weights after it has
    # been closed.
    modules = [phone_with(settings).open(path, source) for path in paths for source in SOURCES]
    for module in modules:
        module.load("forward")
    for module in modules:
        assert_close(module.run("forward", x), expected, tolerance)
        module.close()


class OneFilterUsedManyWays(nn.Module):
    """A model whose layers have weights of equal bytes, which the weight cache must tell apart."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(randn(8, 3, 3, 8) / 8)

    def forward(self, image, other, rows):
        filters = self.weight.permute(0, 3, 1, 2)
        return (
            F.conv2d(image, filters),
            F.conv2d(other * 5 + 3, filters),
            F.conv2d(image, self.weight.view(8, 9, 1, 8).permute(0, 3, 1, 2)),
            F.conv_transpose2d(image, filters.transpose(0, 1), stride=2),
            F.linear(rows, self.weight.view(72, 8)),
            F.linear(rows.flatten(1), self.weight.view(8, 72)),
            rows @ self.weight.view(3, 8, 24),
            rows @ self.weight.view(3, 24, 8).mT,
        )


@pytest.mark.parametrize("scheme", [None, "int8", "dynamic-int8"])
@pytest.mark.parametrize("source", SOURCES)
def test_layers_with_equal_weights_keep_their_own_packing(scheme, source, phone_with):
    torch.manual_seed(0)
    inputs = randn(1, 8, 10, 10), randn(1, 8, 7, 7), randn(3, 9, 8)
    with running_on(phone_with(Settings()), source):
        check(OneFilterUsedManyWays(), *inputs, target="xnnpack", quantize=scheme)


@pytest.mark.long
def test_constants_count_towards_the_limit_on_a_delegates_arguments(phone_with):
    addends = list(randn(2100, 3))
    model = as_module(lambda x: [x + addend for addend in addends])
    with running_on(phone_with(Settings())):
        assert check(model, randn(3), target="xnnpack").report.delegate_calls == 2


class Counters(nn.Module):
    """A model whose methods `add` and `read` share a total, while `tick` has its own state."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(4))
        self.register_buffer("ticks", torch.full((4,), 5.0))

    def add(self, x):
        return self.total.add_(x) * 2

    def read(self, x):
        return x * self.total

    def tick(self, x):
        return x * self.ticks.add_(1)


METHODS = ("add", "read", "tick")


@pytest.fixture(scope="module")
def counters(tmp_path_factory):
    model, path = Counters().eval(), tmp_path_factory.mktemp("methods") / "counters.pte"
    methods = {name: getattr(model, name) for name in METHODS}
    ld.compile(methods, dict.fromkeys(METHODS, (randn(4),)), "xnnpack").save(path)
    return model, path


@pytest.mark.parametrize("share_arenas", [False, True])
@pytest.mark.parametrize("order", list(itertools.permutations(METHODS)), ids="-".join)
def test_methods_are_right_or_fail_in_any_order(counters, order, share_arenas, on_phone):
    reference, x = copy.deepcopy(counters[0]), randn(4)
    with on_phone.open(counters[1], share_arenas=share_arenas) as module:
        # The module loads each method on its first call.
        for position, name in enumerate(order * 2):
            if name == "read" and not (share_arenas and "add" in order[:position]):
                with pytest.raises(RuntimeError, match="share_memory_arenas=true, and load `add`"):
                    module.run(name, x)
            else:
                assert_close(module.run(name, x), getattr(reference, name)(x))
