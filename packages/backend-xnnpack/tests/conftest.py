import functools

import pytest
import torch

from lowerdeck import testing
from lowerdeck.backend import Site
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


@pytest.fixture
def force_forms(monkeypatch):
    """Return a function that makes `pick(site)` the default form of every site."""
    return lambda pick: monkeypatch.setattr(Site, "default", property(pick))


@pytest.fixture
def check_every_form(force_forms):
    """Return a function that checks a model on the runtime in each form of one kind of site.

    It takes the kind and then the arguments of `testing.check`, and returns the reports by form.
    """

    def check(kind, model, *inputs, **settings):
        offered, reports = {}, {}

        def pick(site):
            if site.kind == kind:
                offered.update(dict.fromkeys(site.forms))
                if wanted in site.forms:
                    return wanted
            return min(site.forms, key=site.costs.get) if site.kind != kind else site.forms[0]

        force_forms(pick)
        wanted = None
        first = testing.check(model, *inputs, target="xnnpack", **settings).report
        assert offered, f"The model has no site of the kind {kind}."
        reports[next(iter(offered))] = first
        while wanted := next((form for form in offered if form not in reports), None):
            reports[wanted] = testing.check(model, *inputs, target="xnnpack", **settings).report
        return reports

    return check
