"""Builds random TOSA graphs with Arm's serializer, and runs them on the simulator and reference."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from tosa_tools import tosa_serializer as tosa

from lowerdeck_ethosu.blob import Blob, IoTensor
from lowerdeck_ethosu.simulator import Simulator
from lowerdeck_ethosu.vela import driver
from lowerdeck_tosa.api import ReferenceModel

BITS = {"bool": 1, "int8": 8, "int16": 16, "int32": 32, "int48": 48}
NAN = tosa.NanPropagationMode.PROPAGATE


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple
    type: str

    @property
    def bits(self):
        return BITS[self.type]


def tosa_type(name):
    return getattr(tosa.DType, name.upper())


class Graph:
    """A TOSA graph under construction, with its input values and a seeded random generator."""

    def __init__(self, seed, system):
        self.random, self.system = np.random.default_rng(seed), system
        self.is_u85 = system.npu.family == "u85"
        self._file, self._values = tosa.TosaSerializer(targetMinor=0, targetDraft=False), []

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def flip(self):
        return self.pick(True, False)

    def size(self, most, least=1):
        """Draw a size. Small sizes are likelier, because they have the most special cases."""
        return int(math.exp(self.random.uniform(math.log(least), math.log(most + 1))))

    def sizes(self, *most):
        return tuple(map(self.size, most))

    def numbers(self, shape, bits):
        return self.random.integers(-(1 << bits - 1), 1 << bits - 1, shape)

    def int8_or_int16(self):
        return self.pick("int8", "int16")

    def parameter(self, shape, type):
        tensor = self._file.addIntermediate(shape, tosa_type(type))
        self._file.addInputTensor(tensor)
        return Tensor(tensor.name, tuple(shape), type)

    def input(self, shape, type, values=None):
        values = self.numbers(shape, BITS[type]) if values is None else values
        self._values.append(np.asarray(values).astype(type))
        return self.parameter(shape, type)

    def constant(self, values, type):
        values = np.asarray(values).astype("int64" if type in ("int48", "shape") else type)
        return Tensor(
            self._file.addConst(values.shape, tosa_type(type), values).name, values.shape, type
        )

    def ops(self, name, operands, results, attributes):
        """Add an operator. A list operand is a shape, and each result is a (shape, type) pair."""
        operands = [x if isinstance(x, Tensor) else self.constant(x, "shape") for x in operands]
        made = [
            Tensor(self._file.addIntermediate(shape, tosa_type(type)).name, tuple(shape), type)
            for shape, type in results
        ]
        code, attribute = getattr(tosa.Op, name), tosa.TosaSerializerAttribute()
        attribute.setAttribute(code, *attributes)
        self._file.addOperator(code, [x.name for x in operands], [y.name for y in made], attribute)
        return made

    def op(self, name, operands, shape=None, type=None, attributes=()):
        """Add an operator with one result, by default of the first operand's shape and type."""
        result = operands[0].shape if shape is None else shape, type or operands[0].type
        return self.ops(name, operands, [result], attributes)[0]

    def set_outputs(self, outputs):
        for output in outputs if isinstance(outputs, list) else [outputs]:
            self._file.currRegion.currBasicBlock.addOutput(output.name)

    def subgraph(self, name, like, build):
        """Start a subgraph, ending the current graph. `build` gets tensors typed like `like`."""
        self._file.startRegion(name)
        self._file.addBasicBlock(name)
        self.set_outputs(build(*(self.parameter(x.shape, x.type) for x in like)))

    def results(self, schedule):
        """Compile with Vela, and pair each simulated output with the reference model's."""
        data = self._file.serialize()
        compiled = driver.compile_tosa(data, self.system, schedule)
        inputs, outputs = (
            [IoTensor(x.shape, x.element_bytes, x.offset) for x in tensors]
            for tensors in (compiled.inputs, compiled.outputs)
        )
        blob = Blob(compiled.commands, compiled.constants, compiled.scratch_bytes, inputs, outputs)
        # The NPU's true has all its bits set.
        stored = [-x.astype("int8") if x.dtype == bool else x for x in self._values]
        ours = Simulator(blob, compiled.fast_scratch_bytes).run(stored)
        theirs = ReferenceModel(data).run(list(map(torch.from_numpy, self._values)))
        return [
            (data != 0 if y.dtype == bool else data.view(y.dtype), y)
            for data, y in zip(ours, (y.numpy().ravel() for y in theirs), strict=True)
        ]


class Layers(Graph):
    """A graph builder that adds operators with random operands and attributes."""

    def any_input(self, type, bits=None):
        shape = self.sizes(2, 9, 20, 40)[-self.size(4) :]
        return self.input(shape, type, self.numbers(shape, bits) if bits else None)

    def second_operand(self, x, values=None):
        """Draw a second operand for `x`: an input or a constant, which may be broadcast."""
        shape = self.pick(x.shape, [1] * len(x.shape), [self.pick(1, size) for size in x.shape])
        numbers = (
            self.numbers(shape, x.bits) if values is None else self.random.choice(values, shape)
        )
        return self.input(shape, x.type, numbers) if self.flip() else self.constant(numbers, x.type)

    def zero_point(self, type):
        return self.constant(self.numbers(1, 7) if type == "int8" else [0], type)

    def rescale(self, x, type, factor, per_channel=False, spread=0.5, rounds_twice=None):
        """Add a RESCALE by about `factor`, with any zero points that the types allow."""
        bits = 15 if x.type == "int48" else 31
        factors = self.random.uniform(1 - spread, 1 + spread, x.shape[-1] if per_channel else 1)
        fractions, exponents = np.frexp(factor * factors)
        rounds_twice = bits == 31 and (self.flip() if rounds_twice is None else rounds_twice)
        rounding = (
            tosa.RoundingMode.DOUBLE_ROUND if rounds_twice else tosa.RoundingMode.SINGLE_ROUND
        )
        operands = [
            x,
            self.constant(fractions * 2**bits, f"int{bits + 1}"),
            self.constant(bits - exponents, "int8"),
            *map(self.zero_point, (x.type, type)),
        ]
        attributes = bits == 31, rounding, per_channel, False, False
        return self.op("RESCALE", operands, None, type, attributes)

    def weights(self, shape):
        """Draw weights. Few distinct values trigger the U85's palettes, and zeros its sparsity."""
        values = self.random.choice(self.numbers(self.pick(3, 15, 1000, 1000), 8), shape).clip(-127)
        if self.pick(True, False, False):
            values[..., self.random.permutation(4)[np.arange(shape[-1]) % 4] < 2] = 0
        return self.constant(values, "int8")

    def window(self, x, most, most_stride, most_dilation=1, pads=True):
        """Draw a kernel, padding, stride and dilation that fit `x` exactly, and the output size."""

        def along(size):
            while True:
                kernel, stride, dilation = self.sizes(most, most_stride, most_dilation)
                padding = self.random.integers(kernel, size=2) * pads
                steps, rest = divmod(size + sum(padding) - (kernel - 1) * dilation - 1, stride)
                if steps >= 0 and not rest:
                    return kernel, padding, stride, dilation, int(steps) + 1

        kernel, padding, stride, dilation, area = zip(*map(along, x.shape[1:-1]), strict=True)
        return kernel, np.concatenate(padding), stride, dilation, area

    def layer(self, name, x, filters, shape, geometry, per_channel):
        """Add a convolution of any kind, with its bias and a rescale back to the input's type."""
        accumulator = "int32" if x.type == "int8" else "int48"
        bias = self.constant(self.numbers(shape[-1], x.bits + 6), accumulator)
        operands = x, filters, bias, self.zero_point(x.type), self.constant([0], "int8")
        sums = self.op(
            name, operands, shape, accumulator, (*geometry, False, tosa_type(accumulator))
        )
        terms = math.prod(filters.shape) / shape[-1]
        return self.rescale(sums, x.type, 0.01 / math.sqrt(terms), per_channel)

    def convolve(self, x, depth, *limits):
        kernel, *geometry, area = self.window(x, *limits)
        filters, shape = self.weights((depth, *kernel, x.shape[-1])), (x.shape[0], *area, depth)
        return self.layer(f"CONV{len(area)}D", x, filters, shape, geometry, self.flip())

    def convolve_depthwise(self, x, *limits):
        kernel, *geometry, area = self.window(x, *limits)
        filters = self.constant(self.numbers((*kernel, x.shape[3], 1), 8).clip(-127), "int8")
        shape = x.shape[0], *area, x.shape[3]
        return self.layer("DEPTHWISE_CONV2D", x, filters, shape, geometry, self.flip())

    def pool(self, x, most):
        is_maximum = self.flip()
        kernel, padding, stride, _, area = self.window(x, most, 3, pads=is_maximum or most <= 8)
        shape = x.shape[0], *area, x.shape[3]
        if is_maximum:
            return self.op("MAX_POOL2D", [x], shape, None, (kernel, stride, padding, NAN))
        operands = x, self.zero_point(x.type), self.zero_point(x.type)
        return self.op(
            "AVG_POOL2D", operands, shape, None, (kernel, stride, padding, tosa_type("int32"))
        )

    def look_up(self, x):
        if x.type == "int8":
            return self.op("TABLE", [x, self.constant(self.numbers(256, 8), "int8")])
        fine = self.op("TABLE", [x, self.constant(self.numbers(513, 15), "int16")], None, "int32")
        return self.rescale(fine, "int16", 2**-7, spread=self.pick(0, 0.5), rounds_twice=False)

    def clamp(self, x):
        low, high = -abs(self.numbers(1, x.bits)), abs(self.numbers(1, x.bits) // 2)
        limits = (list(limit.astype(x.type).view("uint8")) for limit in (low, high))
        return self.op("CLAMP", [x], attributes=(*limits, NAN))

    def add(self, x, y):
        """Add a sum in the pattern that every NPU fuses: one addend's scale is a power of two."""
        unit = 2 ** (19 if x.type == "int8" else 14)
        addends = [
            self.rescale(x, "int32", unit, spread=0, rounds_twice=False),
            self.rescale(y, "int32", 0.6 * unit, rounds_twice=False),
        ]
        total = self.op(self.pick("ADD", "SUB"), addends[:: self.pick(1, -1)], x.shape)
        return self.rescale(total, x.type, 0.7 / unit)

    def multiply(self, x, y, shift=0):
        factors = [x, y][:: self.pick(1, -1)]
        return self.op("MUL", [*factors, self.constant([shift], "int8")], x.shape, "int32")

    def extreme(self, x, y):
        operands = [x, y][:: self.pick(1, -1)]
        return self.op(self.pick("MAXIMUM", "MINIMUM"), operands, x.shape, None, [NAN])

    def reduce(self, name, x):
        axis = int(self.random.integers(len(x.shape)))
        shape = [1 if each == axis else size for each, size in enumerate(x.shape)]
        return self.op(name, [x], shape, None, (axis, NAN) if "_M" in name else [axis])

    def argmax(self, x, axis):
        return self.op("ARGMAX", [x], x.shape[:axis] + x.shape[axis + 1 :], "int32", (axis, NAN))

    def move(self, x):
        """Add a random operator that only moves elements, and keeps the rank."""
        rank, shape = len(x.shape), np.array(x.shape)
        order, axis = self.random.permutation(rank), int(self.random.integers(rank))
        sides, starts = self.random.integers(2, size=(rank, 2)), self.random.integers(shape) // 2
        copies = 1 + (np.arange(rank) == axis)
        match self.pick("transpose", "transpose", "pad", "slice", "tile", "concat", "reverse", ""):
            case "transpose":
                return self.op("TRANSPOSE", [x], shape[order], None, [order])
            case "pad":
                filler = self.constant(self.numbers(1, 8), x.type)
                return self.op("PAD", [x, sides.ravel(), filler], shape + sides.sum(1))
            case "slice":
                sizes = shape - starts - (shape > 3) * sides[:, 0]
                return self.op("SLICE", [x, starts, sizes], sizes)
            case "tile":
                return self.op("TILE", [x, copies], shape * copies)
            case "concat":
                parts = [x, self.input(shape, x.type)][:: self.pick(1, -1)]
                return self.op("CONCAT", parts, shape * copies, None, [axis])
            case "reverse" if self.is_u85 or axis < rank - 1:
                return self.op("REVERSE", [x], attributes=[axis])
        return self.op("RESHAPE", [x, shape[order]], shape[order])

    def resize(self, x, axes, is_bilinear, rounds_twice=False):
        """Add a RESIZE. `axes` has each axis's scale numerator and denominator, offset and size."""
        (parts_y, parts_x), (step_y, step_x), starts, area = zip(*axes, strict=True)
        borders = [
            (count - 1) * step + start - (size - 1) * parts
            for (parts, step, start, count), size in zip(axes, x.shape[1:3], strict=True)
        ]
        operands = x, [parts_y, step_y, parts_x, step_x], starts, borders
        shape = x.shape[0], *area, x.shape[3]
        if not is_bilinear:
            return self.op("RESIZE", operands, shape, None, [tosa.ResizeMode.NEAREST])
        accumulator = "int32" if x.type == "int8" else "int48"
        y = self.op("RESIZE", operands, shape, accumulator, [tosa.ResizeMode.BILINEAR])
        return self.rescale(y, x.type, 1 / parts_y / parts_x, spread=0, rounds_twice=rounds_twice)


@pytest.fixture
def new_graph():
    return Layers
