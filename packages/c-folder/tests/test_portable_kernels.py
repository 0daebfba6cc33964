"""The portable kernels alone, as the target of a backend that has no library and no device."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from lowerdeck import plugins, testing
from lowerdeck.backend import Runner, Serializer, Target
from lowerdeck.c_folder import Emitter, FolderFormat, Library, name_option, tolerance_for
from lowerdeck.c_folder.kernels import (
    ALL_DECOMPOSITIONS,
    ALL_KERNELS,
    Sources,
    quantize_by_reciprocal,
)
from lowerdeck.hookspecs import hookimpl
from lowerdeck.passes import ELEMENTARY_DECOMPOSITIONS, Pass

FORMAT = FolderFormat("portable")


def serialize(compilation):
    method = compilation.module.methods["forward"]
    plan = Emitter(ALL_KERNELS).plan(method)
    headers = Sources().headers_for(plan.call_counts.keys() - {"COPY"})
    library = Library("".join(f'#include "{path}"\n' for path in headers), headers)
    tolerance = tolerance_for(method.graph, quantize_by_reciprocal)
    compilation.artifact = FORMAT.write(compilation, plan, library, tolerance)


class PortablePlugin:
    @hookimpl
    def register_targets(self):
        rules, rewrites = ALL_KERNELS.general_rules, ALL_DECOMPOSITIONS + ELEMENTARY_DECOMPOSITIONS
        names = "portable", "Plain C.", "portable", "portable"
        return [Target(*names, rules, rewrites, options=[name_option()])]

    @hookimpl
    def register_lowerings(self, target):
        entries = [each for found in ALL_KERNELS.by_op.values() for each in found]
        return entries if target.name == "portable" else []

    @hookimpl
    def register_serializers(self):
        passes = [Pass("serialize", serialize)]
        return [Serializer("portable", ".plain", passes.copy, FORMAT.describe, writes_folders=True)]

    @hookimpl
    def register_runners(self):
        return [Runner("portable", FORMAT.open, FORMAT.accepts)]


@pytest.fixture(autouse=True)
def _portable_plugin(monkeypatch):
    monkeypatch.setenv("CC", "cc -Wall -Wextra -Werror")
    torch.manual_seed(0)
    name = plugins.manager().register(PortablePlugin())
    yield
    plugins.manager().unregister(name=name)


def functions(x):
    positive = x.abs() + 0.1
    rounded = x.floor(), x.ceil(), (x * 2).round()
    return -x, x.sigmoid(), x.tanh(), x.sin(), x.cos(), positive.log(), positive.sqrt(), *rounded


def arithmetic(x, row):
    large, small = x > row, x < 1
    return (x + row) * (row - x) / 3, torch.where(large & small, x, row), ~large | small


def movement(x, ids):
    joined = torch.cat([x[:, 1::2, 1:], x[:, :1, :-1]], 1).permute(2, 0, 1)
    padded = F.pad(x, (1, 2, 0, 1), value=-1.5), F.pad(ids, (2, 0), value=7)
    return joined.contiguous(), x[:, :1].expand(2, 3, 4).contiguous(), ids.T.contiguous(), *padded


def pools(x):
    with_nan = torch.where(x > 2, torch.nan, x)
    average = F.avg_pool2d(x, (3, 2), 2, 1, count_include_pad=False)
    return F.max_pool2d(with_nan, (2, 3), (1, 2), 1), average


CASES = {
    "functions": (functions, [(3, 7)]),
    "arithmetic": (arithmetic, [(2, 3, 4), (3, 1)]),
    "pools": (pools, [(2, 3, 7, 6)]),
    "products": (lambda a, b: (a @ b, a @ a.mT, a.softmax(-1)), [(2, 3, 4, 5), (1, 3, 5, 2)]),
    "linear": (nn.Linear(5, 3), [(2, 4, 5)]),
    "convolution": (nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 3), groups=2), [(2, 4, 7, 6)]),
    "transposed convolution": (nn.ConvTranspose1d(2, 3, 3, 2), [(1, 2, 5)]),
}


@pytest.mark.parametrize("name", CASES)
def test_float_operators(name):
    model, shapes = CASES[name]
    testing.check(model, *map(randn, shapes), target="portable")


def test_data_movement():
    testing.check(movement, randn(2, 5, 4), torch.randint(1 << 40, (2, 3)), target="portable")


@pytest.mark.parametrize("seed", range(3))
def test_random_views(seed):
    testing.check_random_graph(seed, "portable")
