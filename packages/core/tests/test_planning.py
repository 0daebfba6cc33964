"""The partitioner and the memory planner."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import randn

from lowerdeck.backend import Buffer, Region, partition, plan_arena
from lowerdeck.ir import ops
from lowerdeck.testing import random_model

lifetimes = st.tuples(
    st.integers(0, 500),
    st.integers(0, 20),
    st.integers(0, 6),
    st.sampled_from([False] * 5 + [True]),
)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(lifetimes, max_size=25))
def test_buffers_alive_together_never_overlap(entries):
    buffers = [
        Buffer(size, first, first + span, persistent) for size, first, span, persistent in entries
    ]
    total = plan_arena(buffers, alignment=16)
    assert all(b.offset % 16 == 0 and b.offset + b.size <= total for b in buffers)
    for a, b in itertools.combinations(buffers, 2):
        if a.is_persistent or b.is_persistent or (a.first <= b.last and b.first <= a.last):
            assert min(a.offset + a.size, b.offset + b.size) <= max(a.offset, b.offset)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(lifetimes, max_size=12), st.lists(st.tuples(*[st.integers(0, 20)] * 3), max_size=4))
def test_anchored_buffers_keep_their_distance_and_overlap_only_their_own_group(entries, calls):
    groups = [[Buffer(size, first, first + span)] for size, first, span, _ in entries]
    for step, before, after in calls:
        scratch = Buffer(256, step, step)
        operand = Buffer(100, step - before, step, anchor=(scratch, 144))
        groups.append([scratch, operand, Buffer(40, step, step + after, anchor=(scratch, 16))])
    buffers = [buffer for group in groups for buffer in group]
    total = plan_arena(buffers, alignment=32)
    for b in buffers:
        assert 0 <= b.offset <= total - b.size
        assert b.offset == b.anchor[0].offset + b.anchor[1] if b.anchor else b.offset % 32 == 0
    for one, other in itertools.combinations(groups, 2):
        for a, b in itertools.product(one, other):
            if a.first <= b.last and b.first <= a.last:
                assert min(a.offset + a.size, b.offset + b.size) <= max(a.offset, b.offset)


def test_the_memory_around_an_anchored_buffer_is_free_before_the_call():
    floats, scratch = Buffer(256, 0, 0), Buffer(224, 1, 1)
    quantized = Buffer(64, 0, 1, anchor=(scratch, 0))
    assert plan_arena([floats, quantized, scratch], alignment=32) == 64 + 256


def test_a_chain_needs_two_buffers():
    assert plan_arena([Buffer(64, step, step + 1) for step in range(100)], alignment=16) == 128


def test_independent_work_shares_regions_around_a_refused_node(imported):
    graph = imported(lambda x: x.exp().erf().tanh() + x.sin().erf().cos(), randn(3))
    steps = partition(graph, lambda node: node.op is not ops.erf, max_ports=10)
    names = [
        [node.op.name for node in step.nodes] if isinstance(step, Region) else step.op.name
        for step in steps
    ]
    assert names == [["exp", "sin"], "erf", "erf", ["tanh", "cos", "add"]]


@pytest.mark.parametrize("seed", range(10))
def test_any_partition_runs_in_order(imported, seed):
    model, inputs = random_model(seed)
    graph, rng = imported(model, *inputs), random.Random(seed)
    accepted = {node for node in graph if rng.random() < 0.7}
    ready, seen = {*graph.inputs, *graph.states}, []
    for step in partition(graph, accepted.__contains__, max_ports=5):
        assert all(value in ready or value.is_constant for value in step.inputs)
        if isinstance(step, Region):
            assert accepted.issuperset(step.nodes)
            assert len(step.inputs) + len(step.outputs) <= 5
        ready.update(step.outputs)
        seen += step.nodes if isinstance(step, Region) else [step]
    assert sorted(map(id, seen)) == sorted(map(id, graph))
