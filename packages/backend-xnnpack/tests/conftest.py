import functools

import pytest
import torch

from lowerdeck import testing
from lowerdeck_xnnpack.api import GraphEmitter


@pytest.fixture(autouse=True)
def _seeded_and_checked(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("LOWERDECK_CHECK", "1")


@pytest.fixture
def check():
    """Return `testing.check` for XNNPACK. Without `fallbacks`, only the delegate may compute."""

    @functools.wraps(testing.check)
    def check(model, *inputs, **options):
        program = testing.check(model, *inputs, target="xnnpack", **options)
        if "fallbacks" not in options:
            assert program.report.delegate_calls
            copies = ("aten::copy_", "aten::alias_copy", "aten::select_copy", "aten::empty")
            bookkeeping = ("executorch_prim::", "aten::sym_size", *copies)
            assert all(name.startswith(bookkeeping) for name in program.report.kernel_calls)
        return program

    return check


@pytest.fixture
def emitted_nodes(monkeypatch):
    """Return a list that collects the kind and fields of each XNNPACK node as it is emitted."""
    nodes, emit = [], GraphEmitter.node

    def record(out, kind, *limits, **fields):
        nodes.append((kind, fields))
        emit(out, kind, *limits, **fields)

    monkeypatch.setattr(GraphEmitter, "node", record)
    return nodes
