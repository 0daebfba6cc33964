"""The simulator equals Arm's reference model, bit for bit, on what Vela makes of random graphs.

LOWERDECK_SEEDS=100 runs that many graphs of each kind on each NPU.
"""

import math
import os
import re
import zlib

import numpy as np
import pytest
from tosa_tools.tosa_serializer import RoundingMode

from lowerdeck_ethosu.npus import NPUS
from lowerdeck_ethosu.system import System
from lowerdeck_ethosu.vela.driver import Schedule
from lowerdeck_ethosu.vela.errors import VelaError

SEEDS = range(int(os.environ.get("LOWERDECK_SEEDS", "2")))
MEMORY_MODES = ("Shared_Sram", "Sram_Only", "Dedicated_Sram_256KB")
MOST_DRAWS = 20


def convolution(g):
    return g.convolve(g.input(g.sizes(2, 14, 14, 70), g.int8_or_int16()), g.size(90), 10, 4, 3)


def pointwise_convolution(g):
    x = g.input((1, *g.sizes(6, 12), g.size(400, least=16)), g.int8_or_int16())
    return g.convolve(x, g.size(400, least=16), 1, 1)


def depthwise_convolution(g):
    return g.convolve_depthwise(g.input(g.sizes(2, 20, 20, 150), g.int8_or_int16()), 10, 4, 3)


def transposed_convolution(g):
    x = g.input((1, *g.sizes(6, 6, 20)), g.int8_or_int16())
    kernel, stride, depth = g.sizes(5, 5), g.pick((2, 2), (2, 2), (1, 1), (3, 2)), g.size(20)
    area = [(n - 1) * s + k for n, s, k in zip(x.shape[1:3], stride, kernel, strict=True)]
    filters = g.weights((depth, *kernel, x.shape[3]))
    return g.layer("TRANSPOSE_CONV2D", x, filters, (1, *area, depth), ([0] * 4, stride), g.flip())


def pool(g):
    return g.pool(g.input(g.sizes(2, 20, 20, 40), g.int8_or_int16()), g.pick(3, 8, 20))


def network(g):
    """Build a network large enough for cascades, rolling buffers and weights fetched by DMA."""
    x = g.input((1, g.size(40, least=24), g.size(24, least=12), g.size(8)), g.int8_or_int16())
    for _ in range(2):
        x = g.clamp(g.convolve(x, g.size(48, least=12), 3, 1))
        x = g.look_up(g.convolve_depthwise(x, 3, 2))
    return g.convolve(x, g.size(200, least=30), 1, 1)


def mixture(g):
    """Build operators in any order for Vela to fuse, with clamps where it would miscompile."""
    made = [g.input((1, *g.sizes(12, 12, 40)), g.int8_or_int16())]

    def other(x):
        return g.pick(*(y for y in made if y.shape == x.shape)) if g.flip() else g.second_operand(x)

    steps = (
        lambda x: g.add(x, other(x)),
        lambda x: g.rescale(g.multiply(x, other(x)), x.type, 2.0 ** (2 - x.bits)),
        lambda x: g.rescale(
            g.extreme(g.rescale(x, "int32", 9), g.constant([[[[5]]]], "int32")), x.type, 0.1
        ),
        lambda x: g.rescale(x, x.type, 1, per_channel=g.flip()),
        lambda x: g.convolve(x, g.size(40), 3, 2),
        lambda x: g.convolve_depthwise(x, 3, 2),
        lambda x: g.clamp(g.pool(x, 3)),
        lambda x: g.clamp(g.reduce(g.pick("REDUCE_MAX", "REDUCE_MIN"), x)),
        lambda x: g.clamp(g.move(g.clamp(x))),
        g.look_up,
        g.clamp,
    )
    for _ in range(g.size(7, least=3)):
        made.append(g.pick(*steps)(made[-1]))
    return made[-1]


def rescale(g):
    source, target = g.pick(8, 16, 32), g.pick(8, 16, 32)
    x = g.any_input(f"int{source}", bits=min(source, 24))
    return g.rescale(x, f"int{target}", 2.0 ** (min(target, 20) - min(source, 24)), g.flip())


def unsigned_io(g):
    def convert(x, zero_points, is_unsigned):
        scale = g.constant([3 << 29], "int32"), g.constant([31], "int8")
        operands = x, *scale, *(g.constant([zero], "int8") for zero in zero_points)
        attributes = True, RoundingMode.SINGLE_ROUND, False, *is_unsigned
        return g.op("RESCALE", operands, attributes=attributes)

    x = convert(g.any_input("int8"), (200, 3), (True, False))
    return convert(g.look_up(x), (-5, 130), (False, True))


def integer_arithmetic(g):
    x, others = g.any_input("int32", bits=g.pick(8, 30)), g.numbers(50, 30)
    # A U55 always rounds a shift.
    rounds = g.flip() or not g.is_u85
    return [
        *(g.op(name, [x]) for name in ("ABS", "CLZ")),
        *(g.op(name, [g.second_operand(x, others), x], x.shape) for name in ("ADD", "SUB")),
        g.op("NEGATE", [x, g.zero_point("int32"), g.zero_point("int32")]),
        g.extreme(x, g.second_operand(x, others)),
        g.multiply(x, g.second_operand(x, others), shift=g.pick(28, 31)),
        g.op("LOGICAL_LEFT_SHIFT", [x, g.second_operand(x, range(32))]),
        g.op("ARITHMETIC_RIGHT_SHIFT", [x, g.second_operand(x, range(32))], attributes=[rounds]),
        g.op("CAST", [g.any_input(g.int8_or_int16())], None, "int32"),
        g.op(
            "TABLE", [g.any_input("int16"), g.constant(g.numbers(513, 15), "int16")], None, "int32"
        ),
    ]


def matrix_product(g):
    batch, rows, depth, columns = g.sizes(3, 20, 100, 20)
    type = g.int8_or_int16() if g.is_u85 else "int8"
    factors = g.input((batch, rows, depth), type), g.input((batch, depth, columns), type)
    operands = *factors, g.zero_point(type), g.zero_point(type)
    sums = g.op("MATMUL", operands, (batch, rows, columns), "int32" if type == "int8" else "int48")
    return g.rescale(sums, type, 2.0 ** -factors[0].bits / math.sqrt(depth))


def reductions(g):
    x = g.any_input("int32" if g.is_u85 and g.flip() else g.int8_or_int16())
    shape, axis = list(g.sizes(5, 5, 5)), g.pick(0, 1, 2) if g.is_u85 else 2
    shape[axis] = g.size(3000 if g.is_u85 else 127, least=2)
    return [
        *(g.reduce(name, x) for name in ("REDUCE_MAX", "REDUCE_MIN")),
        g.reduce("REDUCE_SUM", g.any_input("int32", bits=24)),
        g.argmax(g.input(shape, g.int8_or_int16() if g.is_u85 else "int8"), axis),
    ]


def movement(g):
    x = g.any_input(g.pick("int8", "int16", "int32"))
    return [g.op("IDENTITY", [g.move(x)]) for _ in range(4)]


def long_axis(g):
    """Build operators on an axis too long for the NPU's registers, so that Vela splits it."""
    shape = np.roll([1, g.size(2), g.size(70000, least=65537)], g.pick(0, 1, 2))
    x = g.input(shape, g.int8_or_int16())
    results = [g.add(x, g.second_operand(x)), g.reduce("REDUCE_MAX", x)]
    return [*results, g.argmax(x, int(shape.argmax()))] if g.is_u85 else results


def resize(g):
    x = g.input((1, g.size(9, least=2), g.size(40, least=2), g.size(40)), g.int8_or_int16())
    factor, axes = g.pick(2, 2, 4, 8), []
    alignment = g.pick("corners", "centres", *["any"] * 3 * g.is_u85)
    for size in x.shape[1:3]:
        if alignment == "corners":
            axes.append((factor, 1, 0, (size - 1) * factor + 1))
        elif alignment == "centres":
            axes.append((2 * factor, 2, 1 - factor, size * factor))
        else:
            parts, step = g.size(40), g.size(12)
            start = int(g.random.integers(-parts, parts))
            axes.append((parts, step, start, (size * parts - start - 1) // step + 1))
    return g.resize(x, axes, is_bilinear=g.flip())


def logic(g):
    x = g.any_input("int32", bits=3)
    first, second, third = (
        g.op(name, [x, g.second_operand(x, range(-4, 4))], None, "bool")
        for name in ("EQUAL", "GREATER", "GREATER_EQUAL")
    )
    return [
        *(g.op(f"LOGICAL_{name}", [first, second]) for name in ("AND", "OR", "XOR")),
        *(g.reduce(name, third) for name in ("REDUCE_ANY", "REDUCE_ALL")),
        g.op("LOGICAL_NOT", [first]),
        g.op("CAST", [second], None, "int8"),
        g.op("CAST", [x], None, "bool"),
        g.op("SELECT", [third, x, g.second_operand(x)], None, "int32"),
    ]


def bits_and_division(g):
    x, int32s = g.any_input(g.pick("int8", "int16", "int32")), g.any_input("int32")
    return [
        *(g.op(f"BITWISE_{name}", [x, g.second_operand(x)]) for name in ("AND", "OR", "XOR")),
        *(
            g.op(f"LOGICAL_{side}_SHIFT", [x, g.second_operand(x, range(x.bits))])
            for side in ("LEFT", "RIGHT")
        ),
        g.op("BITWISE_NOT", [x]),
        g.op("CAST", [int32s], None, g.int8_or_int16()),
        g.op("INTDIV", [int32s, g.second_operand(int32s, [-70000, -3, 1, 2, 7, 1000])]),
        g.multiply(int32s, g.second_operand(int32s)),
    ]


def gather_and_scatter(g):
    (batch, rows, depth), type = g.sizes(3, 50, 40), g.pick("int8", "int16", "int32")
    count, table = g.size(rows), g.input((batch, rows, depth), type)
    chosen = [g.random.permutation(rows)[:count] for _ in range(batch)]
    indices, values = g.input((batch, count), "int32", chosen), g.input((batch, count, depth), type)
    return [
        g.op("GATHER", [table, indices], values.shape),
        g.op("SCATTER", [table, indices, values]),
    ]


def convolution_by_an_input(g, per_channel=False):
    x = g.input((1, *g.sizes(8, 8, 20)), "int8")
    kernel, *geometry, area = g.window(x, 3, 2, 2)
    filters = g.input((g.size(20, least=2), *kernel, x.shape[3]), "int8")
    return g.layer("CONV2D", x, filters, (1, *area, filters.shape[0]), geometry, per_channel)


def convolution_in_three_dimensions(g):
    return g.convolve(g.input((1, *g.sizes(5, 6, 6, 20)), g.int8_or_int16()), g.size(20), 3, 2)


def condition(g):
    x, level = g.input(g.sizes(9, 9), "int8"), g.input([1], "int32")
    is_positive = g.op("GREATER", [level, g.constant([0], "int32")], None, "bool")
    g.set_outputs(g.op("COND_IF", [is_positive, x], x.shape, "int8", ("then", "else")))
    g.subgraph("then", [x], g.look_up)
    g.subgraph("else", [x], g.clamp)


def loop(g):
    def goes_on(count, x):
        return g.op("GREATER", [g.constant([5], "int32"), count], None, "bool")

    def step(count, x):
        return [g.op("ADD", [count, g.constant([1], "int32")]), g.look_up(x)]

    carried = [g.input([1], "int32", [g.size(6)]), g.input(g.sizes(9, 9), "int8")]
    g.set_outputs(
        g.ops("WHILE_LOOP", carried, [(x.shape, x.type) for x in carried], ("test", "body"))
    )
    g.subgraph("test", carried, goes_on)
    g.subgraph("body", carried, step)


FOR_ALL = [
    convolution, pointwise_convolution, depthwise_convolution, transposed_convolution, pool,
    network, mixture, rescale, unsigned_io, integer_arithmetic, matrix_product, reductions,
    movement, long_axis, resize,
]  # fmt: skip
FOR_U85 = [
    logic, bits_and_division, gather_and_scatter, convolution_by_an_input,
    convolution_in_three_dimensions, condition, loop,
]  # fmt: skip
CASES = [
    pytest.param(build, npu, id=f"{build.__name__}-{npu.family}-{npu.macs}")
    for npu in NPUS.values()
    for build in FOR_ALL + FOR_U85 * (npu.family == "u85")
]


# These builders also draw geometries that only the U85 has, and Vela refuses those for the others.
ONLY_ON_U85 = {
    convolution: r"\(Conv2D\) could not run on NPU",
    transposed_convolution: r"\((Transpose)?Conv2D\) could not run on NPU",
    resize: r"\(Resize\) could not run on NPU",
}


def run_graph(new_graph, build, npu, seed, attempt=0):
    """Draw a graph, a memory mode and a schedule, and return the results on both sides."""
    number = zlib.crc32(f"{build.__name__} {npu.name} {seed} {attempt}".encode())
    modes = MEMORY_MODES[:2] if npu.family == "u55" else MEMORY_MODES
    graph = new_graph(number, System.of(npu, memory_mode=modes[number % len(modes)]))
    graph.set_outputs(build(graph) or [])
    return graph.results(Schedule(graph.pick("Size", "Performance")))


def run_supported_graph(new_graph, build, npu, seed):
    """Run the first drawn graph that the NPU supports. Any refusal not in `ONLY_ON_U85` fails."""
    for attempt in range(MOST_DRAWS):
        try:
            return run_graph(new_graph, build, npu, seed, attempt)
        except VelaError as error:
            reason = None if npu.family == "u85" else ONLY_ON_U85.get(build)
            if not (reason and re.search(reason, str(error))):
                raise
    pytest.fail(f"Vela refused {MOST_DRAWS} graphs in a row.")


@pytest.mark.parametrize(("build", "npu"), CASES)
def test_equals_the_reference_model(new_graph, build, npu):
    for seed in SEEDS:
        for ours, theirs in run_supported_graph(new_graph, build, npu, seed):
            np.testing.assert_array_equal(ours, theirs, f"seed {seed}")


@pytest.mark.parametrize("build", ONLY_ON_U85)
def test_each_expected_refusal_still_happens(new_graph, build):
    with pytest.raises(VelaError, match=ONLY_ON_U85[build]):
        [run_graph(new_graph, build, NPUS["ethos-u65-256"], seed) for seed in range(MOST_DRAWS)]


def rescale_of_a_slice(g):
    x = g.op("SLICE", [g.input((1, 4, 4, 16), "int8"), [0, 1, 1, 0], [1, 2, 2, 16]], (1, 2, 2, 16))
    return g.op("ABS", [g.rescale(x, "int32", 9)])


def product_with_a_long_shift(g):
    return g.multiply(g.input([99], "int32"), g.input([99], "int32"), shift=32)


@pytest.mark.parametrize(
    ("build", "npu"),
    [
        (rescale_of_a_slice, "ethos-u55-128"),
        (product_with_a_long_shift, "ethos-u55-128"),
        (lambda g: convolution_by_an_input(g, per_channel=True), "ethos-u85-256"),
    ],
    ids=["rescale_of_a_slice", "product_with_a_long_shift", "scales_by_channel"],
)
def test_a_stream_that_vela_gets_wrong_gives_wrong_results(new_graph, build, npu):
    [(ours, theirs)] = run_graph(new_graph, build, NPUS[npu], seed=0)
    assert not np.array_equal(ours, theirs)
