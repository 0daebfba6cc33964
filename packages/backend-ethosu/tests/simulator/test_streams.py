"""Command streams assembled here: features that Vela never emits from TOSA, and every refusal."""

import numpy as np
import pytest
from ethosu import mlw_codec

from lowerdeck_ethosu.blob import Blob, IoTensor
from lowerdeck_ethosu.simulator import SimulationError, Simulator

SCRATCH_BYTES = 256
DATA = np.arange(SCRATCH_BYTES).astype(np.uint8)
U55, U55_32, U65, U85 = 7, 5, 1 << 28 | 8, 2 << 28 | 8

STOP, CONV, DEPTHWISE, POOL, ELEMENTWISE, RESIZE, DMA, BRANCH = 0, 2, 3, 5, 6, 7, 0x10, 0x4100
IFM_PRECISION, UPSCALE, IFM_REGION, IFM_BASE, IFM_STRIDE_Y = 0x105, 0x107, 0x10F, 0x4000, 0x4005
OFM_PRECISION, OFM_REGION, OFM_BASE, OFM_SCALE = 0x114, 0x11F, 0x4010, 0x4024
IFM2_PRECISION, IFM2_BASE, KERNEL_STRIDE, ACCUMULATOR = 0x185, 0x4080, 0x122, 0x124
ACTIVATION, ACTIVATION_MIN, WEIGHT_LENGTH, SCALE_LENGTH = 0x125, 0x126, 0x4021, 0x4023
SOURCE_REGION, DESTINATION_REGION, SOURCE, DESTINATION, LENGTH = (
    0x130,
    0x131,
    *range(0x4030, 0x4033),
)
GLOBAL_SCALE, INTERNAL, INDEXED = 1 << 8, 1 << 8, 1 << 11


def payload(value, parameter=0):
    return (value & 0xFFFF_FFFF) << 16 | parameter


def address(value):
    return payload(value, value >> 32 & 0xFF)


def tensor(zero_point, tiles, region, base, offset):
    """Return the registers of a 2x2x4 tensor in one tile of the scratch, given their codes."""
    place = {region: 1, base: address(offset), base + 4: address(4), base + 5: address(8)}
    return place | {zero_point: 0, tiles: 1, tiles + 1: 1}


def settings(npu):
    """Return the registers for an operation with a 1x1 window on uint8, or a copy of 16 bytes."""
    return {
        **tensor(0x109, 0x10A, IFM_REGION, IFM_BASE, 0),
        **tensor(0x189, 0x18A, 0x18F, IFM2_BASE, 16),
        **tensor(0x118, 0x11A, OFM_REGION, OFM_BASE, 128),
        **dict.fromkeys((0x100, 0x101, 0x102, 0x103, 0x120, 0x121, 0x128, 0x129, 0x180), 0),
        **dict.fromkeys((IFM_PRECISION, IFM2_PRECISION, UPSCALE, KERNEL_STRIDE, ACCUMULATOR), 0),
        **dict.fromkeys((ACTIVATION, ACTIVATION_MIN, 0x4020, 0x4022, SOURCE, WEIGHT_LENGTH), 0),
        0x104: 3, 0x111: 1, 0x112: 1, 0x113: 3, 0x117: 7, 0x127: 255,
        OFM_PRECISION: GLOBAL_SCALE, OFM_SCALE: payload(1), 0x4025: payload(1), 0x4026: payload(1),
        SOURCE_REGION: 1, DESTINATION_REGION: 1, DESTINATION: address(128), LENGTH: address(16),
        **({0x108: 0, 0x12E: 0} if npu == U85 else {}),
    }  # fmt: skip


def assemble(npu, commands):
    words = []
    for code, operand in commands:
        words += [(operand & 0xFFFF) << 16 | code, *([operand >> 16] if code & 0x4000 else [])]
    return b"COP1" + np.array([1, npu, 0, 5, len(words) << 16 | 2, *words], "<u4").tobytes()


def load(stream, constants=b""):
    whole = [IoTensor((SCRATCH_BYTES,), 1, 0)]
    return Simulator(Blob(stream, constants, SCRATCH_BYTES, whole, whole), fast_scratch_bytes=16)


def run(npu, changes, *operations, data=DATA, constants=b""):
    """Run a stream, and return the scratch's upper half. A change to None unsets a register."""
    commands = [each for each in (settings(npu) | changes).items() if each[1] is not None]
    stream = assemble(npu, [*commands, *operations, (STOP, 0xFFFF)])
    return load(stream, constants).run([data])[0][128:]


@pytest.mark.parametrize("npu", [U55, U65, U85])
def test_four_tiles(npu):
    tiles = {0x10A: 0, 0x10B: 0, 0x10C: 0} | {IFM_BASE + n: address(90 - 20 * n) for n in range(4)}
    result = run(npu, tiles, (POOL, 0))
    assert result[:16:4].tolist() == [90, 70, 50, 30]


def test_a_negative_stride():
    result = run(U55, {IFM_BASE: address(8), IFM_STRIDE_Y: address(-8)}, (POOL, 0))
    assert result[:16:4].tolist() == [8, 12, 0, 4]


@pytest.mark.parametrize(
    ("mode", "expected"),
    [(1, [-1, 0, 1, 2]), (3, [-2, -1, 1, 2]), (4, [-1, 0, 0, 1]), (5, [-2, -1, 0, 1])],
    ids=["natural", "away from zero", "toward zero", "down"],
)
def test_rounding_of_halves(mode, expected):
    data = np.resize(np.array([-3, -1, 1, 3], np.int8), SCRATCH_BYTES)
    changes = {IFM_PRECISION: 1, OFM_PRECISION: GLOBAL_SCALE | 1, ACTIVATION_MIN: 0xFF80}
    result = run(U85, changes | {OFM_SCALE: payload(1, mode << 13 | 1)}, (POOL, 3), data=data)
    assert result[:4].view(np.int8).tolist() == expected


def test_a_product_past_64_bits():
    data = np.resize(np.array([(1 << 46) + 5, -(1 << 46)]).view(np.uint8), SCRATCH_BYTES)
    accumulators = {
        IFM2_PRECISION: 3 << 2 | 1,
        IFM2_BASE: 0,
        0x4084: 0,
        0x4085: 0,
        ACCUMULATOR: 2 << 4 | 1,
    }
    scale = {OFM_SCALE: payload(100 << 24, 1 << 13 | 63), ACTIVATION: 1 << 12}
    result = run(
        U85, accumulators | scale | {OFM_PRECISION: GLOBAL_SCALE | 3}, (POOL, 4), data=data
    )
    assert result[:4].view(np.int16).tolist() == [12800, -12800]


PLANES = {
    0x132: 2, 0x133: 2, LENGTH: address(2),
    0x4033: address(10), 0x4034: address(50), 0x4035: address(2), 0x4036: address(4),
}  # fmt: skip
INDICES = {0x134: 0, 0x4037: 0, 0x4038: payload(4), 0x4039: address(4)}


def test_a_copy_by_rows_and_planes():
    result = run(U85, PLANES | {SOURCE_REGION: 1 | 2 << 9}, (DMA, 0))
    assert result[:8].tolist() == [0, 1, 10, 11, 50, 51, 60, 61]


def test_indices_pick_rows_in_each_plane():
    changes = PLANES | INDICES | {SOURCE_REGION: 1 | 2 << 9 | INDEXED}
    result = run(U85, changes, (DMA, 0), constants=np.array([4, 1, 99, 0, 2], "<i4").tobytes())
    assert result[:8].tolist() == [40, 41, 10, 11, 50, 51, 70, 71]


def test_scratch_holds_nothing_from_the_call_before():
    forth = settings(U55) | {SOURCE_REGION: 2}
    back = {SOURCE_REGION: 1, DESTINATION_REGION: 2, DESTINATION: 0}
    simulator = load(assemble(U55, [*forth.items(), (DMA, 0), *back.items(), (DMA, 0), (STOP, 0)]))
    for _ in range(2):
        assert set(simulator.run([DATA])[0][128:144]) == {0xA5}


TABLE = {SOURCE_REGION: 1, DESTINATION_REGION: INTERNAL, LENGTH: address(256)}
LAST_TWO_OF_16_KB = {DESTINATION: address(14 * 1024)}
INT32 = {IFM_PRECISION: 2 << 2 | 1, IFM2_PRECISION: 2 << 2 | 1}
REFUSALS = {
    "a command": (U55, {0x1F0: 0}, [], "has the command 0x01f0"),
    "another family's command": (U55, {0x12E: 0}, [], "has the command 0x012e"),
    "a choice": (U55, {ACTIVATION: 3}, [], "sets `table_slot` to 3"),
    "a bit": (U85, {KERNEL_STRIDE: 1 << 5}, [], "sets the bits 0x20 of the register 0x0122"),
    "an unset register": (U55, {IFM_REGION: None}, [(POOL, 0)], "needs `ifm_region`"),
    "a pool": (U55, {}, [(POOL, 5)], "has the pooling operation 5"),
    "an elementwise mode": (U85, {}, [(ELEMENTWISE, 5)], "has the elementwise operation 5"),
    "a resize": (U55, {}, [(RESIZE, 0)], "has the resize operation 0"),
    "an operand": (U55, {}, [(DEPTHWISE, 1)], "the operand 1"),
    "upscaling": (U55, {UPSCALE: 1}, [(ELEMENTWISE, 1)], "upscales the input"),
    "a read past the end": (
        U55, {IFM_BASE: address(241)}, [(POOL, 0)], "reads bytes 241 to 257 of the scratch",
    ),
    "a read before the start": (
        U85, {IFM_STRIDE_Y: address(-8)}, [(POOL, 0)], "reads bytes -8 to 8 of the scratch",
    ),
    "a write past the end": (
        U65, {OFM_REGION: 2}, [(POOL, 0)], "writes bytes 128 to 144 of the fast scratch",
    ),
    "a copy past the end": (U55, {LENGTH: address(129)}, [(DMA, 0)], "writes bytes 128 to 257"),
    "a write to constants": (U55, {OFM_REGION: 0}, [(POOL, 0)], "writes to the constants"),
    "a copy to constants": (U85, {DESTINATION_REGION: 0}, [(DMA, 0)], "writes to the constants"),
    "a region": (U55, {IFM_REGION: 3}, [(POOL, 0)], "reads region 3"),
    "an empty copy": (U55, {LENGTH: 0}, [(DMA, 0)], "has an empty DMA"),
    "a copy from inside": (U85, {SOURCE_REGION: INTERNAL}, [(DMA, 0)], "other than a table"),
    "a copy beside the tables": (U55, TABLE | LAST_TWO_OF_16_KB, [(DMA, 0)], "outside its tables"),
    "a missing table": (U85, {ACTIVATION: 1}, [(POOL, 0)], "256 bytes that is not loaded"),
    "an overwritten table": (
        U55_32, TABLE | LAST_TWO_OF_16_KB, [(DMA, 0), (POOL, 0), (ACTIVATION, 16), (POOL, 0)],
        "256 bytes that is not loaded",
    ),
    "a value beside a table": (
        U85, TABLE | {DESTINATION: 0, ACTIVATION: 1 << 12 | 1}, [(DMA, 0), (ELEMENTWISE, 2)],
        "a value outside uint8",
    ),
    "an index": (
        U85, PLANES | INDICES | {SOURCE_REGION: 1 | INDEXED, 0x134: 1}, [(DMA, 0)],
        "an index is 50462976, and must be from 0 to 4",
    ),
    "two indices": (
        U85, {SOURCE_REGION: INDEXED, DESTINATION_REGION: INDEXED}, [(DMA, 0)], "indexes both",
    ),
    "an empty range": (U55, {ACTIVATION_MIN: 256}, [(POOL, 0)], "empty range from 256 to 255"),
    "a division by zero": (U85, {IFM2_BASE: 0}, [(ELEMENTWISE, 11)], "divides by zero"),
    "a long shift": (U55, {IFM2_BASE: address(30)}, [(ELEMENTWISE, 9)], "shifts by 45 bits"),
    "overflow": (U55, INT32 | {IFM_BASE: address(96), 0x113: 0}, [(POOL, 2)], "overflows its 32"),
    "an int32 convolution": (U55, INT32, [(CONV, 0)], "its input has 32 bits"),
    "an int64 operand": (U85, {IFM_PRECISION: 3 << 2}, [(ELEMENTWISE, 1)], "has 64 bits"),
    "an int32 addend": (U55, {IFM_PRECISION: 1 << 8 | 2 << 2}, [(ELEMENTWISE, 1)], "32-bit addend"),
    "weights from a tensor": (U55, {}, [(CONV, 1)], "takes the weights of a window from a tensor"),
    "few scales": (
        U55, {OFM_PRECISION: 0, SCALE_LENGTH: payload(32)}, [(POOL, 1)], "32 bytes of scales for 4",
    ),
    "a fast header": (U85, {0x12E: 1}, [(CONV, 0)], "less than their header"),
    "an input from nowhere": (U85, {IFM_PRECISION: 3 << 14}, [(POOL, 0)], "stored nowhere"),
    "an empty chain": (U85, {IFM_PRECISION: 2 << 14}, [(POOL, 0)], "reads chaining buffer 1"),
    "no accumulators": (U85, {ACCUMULATOR: 1 << 4}, [(POOL, 3)], "reads the accumulators"),
    "a carried average": (U85, {ACCUMULATOR: 1 << 4}, [(POOL, 1)], "into an average"),
    "a stray branch": (U85, {}, [(BRANCH, payload(4000))], "branches to where no command is"),
    "a branch on a tensor": (U85, {}, [(POOL, 0), (BRANCH, 1)], "reads the last result"),
}  # fmt: skip


@pytest.mark.parametrize("name", REFUSALS)
def test_refusal(name):
    npu, changes, operations, reason = REFUSALS[name]
    with pytest.raises(SimulationError, match=f"stopped at word \\d+ .* for ethos-u.*: .*{reason}"):
        run(npu, changes, *operations)


@pytest.mark.parametrize(
    ("count", "reason"),
    [(16, "holds too few weights"), (2000, "holds 2000 weights, and it uses 256")],
)
def test_a_weight_stream_of_the_wrong_length(count, reason):
    weights = bytes(mlw_codec.encode([1, 2] * (count // 2)))
    with pytest.raises(SimulationError, match=reason):
        run(U55, {WEIGHT_LENGTH: payload(len(weights))}, (CONV, 0), constants=weights)


@pytest.mark.parametrize(
    ("stream", "reason"),
    [
        (b"COP2" + bytes(16), "not whole words that begin with COP1"),
        (assemble(U55, [])[:16], "ends inside its header"),
        (b"COP1" + bytes([3, 0, 0, 0]), "has the driver action 3"),
        (assemble(3 << 28 | 8, []), "is for product 3 with 256 MACs"),
        (assemble(U55, [(STOP, 0)] * 3)[:-4], "has 2 of its 3 words"),
        (assemble(U55, [(STOP, 0)])[:-4] + bytes([0, 0x40, 0, 0]), "last command is cut short"),
        (assemble(U55, [(IFM_REGION, 1)]), "does not end with a stop"),
    ],
    ids=range(7),
)
def test_a_damaged_stream(stream, reason):
    with pytest.raises(SimulationError, match=reason):
        load(stream)


def test_inputs_that_do_not_fit():
    simulator = load(assemble(U55, [(STOP, 0)]))
    for inputs, reason in (([], "takes 1 inputs, not 0"), ([DATA.view(np.int16)], "in ones of 2")):
        with pytest.raises(SimulationError, match=reason):
            simulator.run(inputs)


def test_random_damage_gives_a_result_or_a_refusal():
    random = np.random.default_rng(0)
    operations = [(POOL, 0), (POOL, 1), (POOL, 2), (ELEMENTWISE, 1), (ELEMENTWISE, 8), (DMA, 0)]
    refused = 0
    for npu in (U55, U85) * 300:
        registers = settings(npu)
        changes = {
            code: registers[code] ^ 1 << int(random.integers(48 if code & 0x4000 else 16))
            for code in random.choice(list(registers), 2).tolist()
        }
        try:
            run(npu, changes, *operations)
        except SimulationError:
            refused += 1
    assert 100 < refused < 590
