"""The planned scratch memory covers what nnlib needs on both cores, for many random shapes.

The formulas here give the needs of nnlib 5.1.0 for HiFi 4 and 4.1.0 for HiFi 5. One constant in
each formula covers the kernel's fixed state and its address alignment.
"""

import ctypes
import math
import random
import subprocess

import pytest
import torch

from lowerdeck.backend import align
from lowerdeck_hifi import scratch
from lowerdeck_hifi.c_sources import SOURCES
from lowerdeck_hifi.scratch import Window

TYPES = [torch.int8, torch.uint8, torch.int16, torch.float32]
each_type = pytest.mark.parametrize("dtype", TYPES, ids=str)


def windows():
    """Yield random 2-D and 1-D window geometries, each with a number of filters."""
    rng = random.Random(0)
    for _ in range(3000):
        height, width = rng.choice([1, rng.randint(1, 40)]), rng.randint(1, 90)
        axes = []
        for size in (height, width):
            side = rng.randint(1, min(size, rng.choice([3, 70])))
            stride, before = rng.randint(1, side), rng.randint(0, side - 1)
            count = (before + size + rng.randint(0, side - 1) - side) // stride + 1
            axes.append((side, stride, before, count))
        sides, strides, befores, counts = zip(*axes, strict=True)
        image = height, width, rng.randint(1, rng.choice([5, 70]))
        yield Window(*image, *sides, *strides[::-1], *befores[::-1], *counts), rng.randint(1, 64)


def convolution_need(w, filters, dtype, core, is_transposed):
    """Return the scratch bytes of a convolution. `is_transposed` runs a single row as a column."""
    rows, filter_rows, columns = w.padded_height, w.kernel_height, w.kernel_width
    if is_transposed and w.height == w.kernel_height == w.out_height == 1:
        rows, filter_rows, columns = w.padded_width, w.kernel_width, 1
    depth = w.channels if core == 5 else align(w.channels, 2 if dtype == torch.float32 else 4)
    row_bytes = columns * depth * dtype.itemsize
    need = 56 + align(rows * row_bytes, math.lcm(row_bytes, 16))
    if depth != w.channels:
        need += filters * filter_rows * row_bytes
    if core == 5 and dtype == torch.int16:
        need = max(need, filters * filter_rows * align(columns * depth, 8))
    return need


def depthwise_need(w, multiple, dtype):
    depth = align(w.channels * multiple, 16 if dtype.itemsize == 1 else 4)
    row_bytes = w.kernel_width * dtype.itemsize
    filters = w.kernel_height * row_bytes * (depth if dtype.itemsize == 1 else 4)
    three_by_three = 224 + 48 * w.channels if dtype == torch.int8 else 0
    return max(80 + w.padded_height * row_bytes * depth + filters, three_by_three)


def pool_need(w, kind, dtype):
    counts, plane = 4 * (w.out_height + w.out_width), w.width * w.channels
    if w.channels == 1:
        rows = 8 * align(align(w.padded_width + 1, 8) + w.kernel_width, 4)
        return 64 + rows + (counts if kind == "avgpool" else 0)
    if kind == "avgpool" and dtype == torch.float32:
        return 48 + 8 * plane + 4 * w.out_height * w.out_width
    if kind == "avgpool":
        return 80 + counts + 4 * (plane + w.channels) + max(dtype.itemsize * plane, 4 * w.channels)
    right = w.padded_width - w.left - w.width
    padded_row = w.padded_width + align(w.left, 16) + right + w.kernel_width
    widened = max(dtype.itemsize, 2) * (plane + w.channels)
    return 16 + max(widened, w.channels * padded_row if dtype == torch.int8 else 0)


@each_type
def test_convolutions(dtype):
    # `getsize` always assumes that a row is transposed, but uint8 and float32 kernels keep it.
    orientations = (True, False) if dtype in (torch.uint8, torch.float32) else (True,)
    for w, filters in windows():
        if dtype == torch.float32:
            w = w._replace(channels=align(w.channels, 2))
        needs = (convolution_need(w, filters, dtype, c, t) for c in (4, 5) for t in orientations)
        assert scratch.convolution(w, filters, dtype).size >= max(needs), (w, filters)


@each_type
def test_depthwise_convolutions_and_pools(dtype):
    for w, count in windows():
        assert scratch.depthwise(w, count % 3 + 1, dtype).size >= depthwise_need(
            w, count % 3 + 1, dtype
        )
        for kind in ("avgpool", "maxpool"):
            assert scratch.pool(w, kind, dtype).size >= pool_need(w, kind, dtype), (w, kind)


def test_softmax_and_reductions():
    rng = random.Random(0)
    for _ in range(500):
        shape = tuple(rng.randint(1, 40) for _ in range(4))
        axes = tuple(sorted(rng.sample(range(4), rng.randint(1, 4))))
        sums = math.prod(shape) // max(shape[axis] for axis in axes)
        assert scratch.reduction(shape, axes, torch.int8, True).size >= align(4 * sums + 16, 16)
        assert scratch.softmax(sums).size >= align(4 * sums, 16)


EXPORTS = """
int claimed(ld_window *w, int filters, int bytes, int is_transposed)
{
    return (is_transposed ? ld_convolution_scratch : ld_unrotated_scratch)(*w, filters, bytes);
}
"""


def test_convolution_stand_ins_use_between_nnlibs_need_and_the_planned_scratch(cc, tmp_path):
    headers = SOURCES.headers_for(["ld_convolution_scratch", "ld_unrotated_scratch"])
    (tmp_path / "standins").mkdir()
    for path, text in headers.items():
        (tmp_path / path).write_text(text)
    (tmp_path / "claims.c").write_text(f'#include "standins/convolution.h"\n{EXPORTS}')
    subprocess.run([*cc, "-shared", "-fPIC", "claims.c", "-o", "a.so"], cwd=tmp_path, check=True)
    claimed = ctypes.CDLL(tmp_path / "a.so").claimed
    kernels = [(dtype, True) for dtype in TYPES] + [(torch.uint8, False), (torch.float32, False)]
    for w, filters in windows():
        for dtype, is_transposed in kernels:
            claim = claimed((ctypes.c_int * len(w))(*w), filters, dtype.itemsize, is_transposed)
            need = max(convolution_need(w, filters, dtype, core, is_transposed) for core in (4, 5))
            assert need <= claim <= scratch.convolution(w, filters, dtype).size, (w, dtype)
