"""A node's origin is for messages: without it, every target compiles a model to the same nodes."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowerdeck as ld
from lowerdeck import plugins
from lowerdeck.hookspecs import hookimpl
from lowerdeck.passes import Pass


class NeedsPrecision(nn.Module):
    """A model with one of each kind of operator whose nodes get precision flags."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(300, 8), nn.Linear(8, 300, bias=False)
        self.head.weight = self.table.weight
        self.lstm, self.cell = nn.LSTM(8, 8, batch_first=True), nn.GRUCell(8, 8)
        self.norm = nn.GroupNorm(2, 4)

    def forward(self, tokens):
        steps = self.norm(self.lstm(self.table(tokens))[0])
        pooled = F.avg_pool2d(steps[:, None], (3, 1), (1, 1), divisor_override=5)
        return self.head(self.cell(pooled[:, 0, 0], pooled[:, 0, 1])).log_softmax(-1)


class Observer:
    """A plugin that keeps the last compiled graph, and may erase origins right after import."""

    def __init__(self, erases_origins):
        self.erases_origins = erases_origins

    def after_import(self, compilation):
        self.module = compilation.module
        for node in self.module.graphs[0] if self.erases_origins else ():
            node.origin = replace(node.origin, op="", module="", stack_trace="")

    @hookimpl
    def edit_pipeline(self, target, pipeline):
        pipeline.insert_after("import", Pass("observe", self.after_import))


def compiled_nodes(target, scheme, erases_origins):
    torch.manual_seed(0)
    model, inputs = NeedsPrecision().eval(), (torch.randint(300, (2, 4)),)
    observer = Observer(erases_origins)
    plugins.manager().register(observer)
    try:
        ld.compile(model, inputs, target, quantize=scheme and ld.Quantize(scheme, [inputs]))
    finally:
        plugins.manager().unregister(observer)
    return [(node.op, [y.type for y in node.outputs]) for node in observer.module.graphs[0]]


@pytest.mark.parametrize(
    ("target", "scheme"),
    [
        ("xnnpack", None),
        ("xnnpack", "int8"),
        ("xnnpack", "dynamic-int8"),
        ("tosa", None),
        ("tosa", "int8"),
        ("hifi4", "int8"),
        ("litert", None),
        ("tflite-micro", "int8"),
        ("ethos-u55-128", "int8"),
    ],
)
def test_no_decision_is_read_from_an_origin(target, scheme):
    assert compiled_nodes(target, scheme, True) == compiled_nodes(target, scheme, False)
