"""Compiling from several threads, while the model is in use."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn

import lowerdeck as ld
from lowerdeck.ir import format_graph


@pytest.mark.parametrize("shares_a_layer", [False, True])
def test_threads_compile_alike_while_another_runs_the_model(interpreter, shares_a_layer):
    layers = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)]
    model, x = nn.Sequential(*layers, *layers[:shares_a_layer]).eval(), randn(1, 4)
    expected, parameters = model(x), list(model.parameters())
    ld.compile(model, (x,), "toy")
    settings, is_done = (sys.stderr, list(warnings.filters)), threading.Event()

    def run_model():
        while not is_done.wait(0.001):
            assert torch.equal(model(x), expected)

    with ThreadPoolExecutor(4) as threads:
        running = threads.submit(run_model)
        try:
            list(threads.map(lambda _: ld.compile(model, (x,), "toy"), range(6)))
        finally:
            is_done.set()
        running.result()
    assert len(set(map(format_graph, interpreter.graphs))) == 1
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert (sys.stderr, warnings.filters) == settings
