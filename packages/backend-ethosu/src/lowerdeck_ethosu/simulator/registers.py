"""Each family's registers, as named fields. An unlisted bit or choice is an error.

A register's operand is the 16 bits in its command, and above those the payload word, if any.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lowerdeck_ethosu.simulator.arithmetic import Rounding, signed
from lowerdeck_ethosu.simulator.errors import SimulationError, not_modelled
from lowerdeck_ethosu.simulator.stream import HAS_PAYLOAD

_PAYLOAD = 16


@dataclass(frozen=True)
class _Field:
    name: str
    mask: int
    decode: Callable[[int], Any]
    """Computes the field's value from the operand's bits under the mask."""


def _bits(name: str, width: int, at: int = 0, decode: Callable[[int], Any] = int) -> _Field:
    return _Field(name, (1 << width) - 1 << at, lambda bits: decode(bits >> at))


def _flag(name: str, at: int) -> _Field:
    return _bits(name, 1, at, bool)


def _count(name: str, width: int = 16, at: int = 0) -> _Field:
    """Define a field for a size, which is stored minus one."""
    return _bits(name, width, at, lambda stored: stored + 1)


def _choice(name: str, width: int, at: int, choices: Mapping[int, Any]) -> _Field:
    def decode(code: int) -> Any:
        if code not in choices:
            raise not_modelled(f"it sets `{name}` to {code}")
        return choices[code]

    return _bits(name, width, at, decode)


def _address(name: str) -> _Field:
    """Define a signed 40-bit address or stride, whose low 32 bits are in the payload."""
    return _Field(name, 0xFFFF_FFFF_00FF, lambda bits: signed(bits >> 16 | bits << 32, 40))


def _stride(name: str, low: int, high: int) -> _Field:
    """Define a field for a kernel stride, whose two bits are not adjacent."""
    return _Field(
        name, 1 << low | 1 << high, lambda bits: 1 + (bits >> low & 1) + 2 * (bits >> high)
    )


_Table = dict[int, Sequence[_Field]]


def _addresses(first_code: int, *names: str) -> _Table:
    return {HAS_PAYLOAD | code: [_address(name)] for code, name in enumerate(names, first_code)}


def _range(code: int, name: str) -> _Table:
    return _addresses(code, f"{name}_base") | {
        HAS_PAYLOAD | code + 1: [_bits(f"{name}_length", 32, _PAYLOAD)]
    }


def _feature_map(name: str, zero_point: int, tiles: int, region: int, addresses: int) -> _Table:
    """Define the registers that locate a tensor, given the first code of each group."""
    places = ("base0", "base1", "base2", "base3", "stride_x", "stride_y", "stride_c")
    return _addresses(addresses, *(f"{name}_{place}" for place in places)) | {
        zero_point: [_bits(f"{name}_zero_point", 16)],
        tiles: [_count(f"{name}_left_width")],
        tiles + 1: [_count(f"{name}_left_height")],
        tiles + 2: [_count(f"{name}_right_height")],
        region: [_bits(f"{name}_region", 3)],
    }


def _precision(name: str, size_at: int, widths: Sequence[int]) -> list[_Field]:
    return [
        _flag(f"{name}_is_signed", 0),
        _choice(f"{name}_bits", 2, size_at, dict(enumerate(widths))),
        _choice(f"{name}_in_bricks", 2, 6, {0: False, 1: True}),
    ]


def _scale(name: str, multiplier_width: int) -> list[_Field]:
    return [_bits(f"{name}_shift", 6), _bits(f"{name}_multiplier", multiplier_width, _PAYLOAD)]


def _dma_region(name: str) -> list[_Field]:
    return [_bits(f"{name}_region", 3), _flag(f"{name}_is_internal", 8)]


_SHARED: _Table = {
    **_feature_map("ifm", zero_point=0x109, tiles=0x10A, region=0x10F, addresses=0x00),
    **_feature_map("ofm", zero_point=0x118, tiles=0x11A, region=0x11F, addresses=0x10),
    **_feature_map("ifm2", zero_point=0x189, tiles=0x18A, region=0x18F, addresses=0x80),
    **_range(0x20, "weight0"),
    **_range(0x22, "scale0"),
    **_range(0x90, "weight1"),
    **_addresses(0x30, "source_base", "destination_base", "dma_length"),
    0x100: [_bits("pad_top", 7)],
    0x101: [_bits("pad_left", 7)],
    0x102: [_bits("pad_right", 8)],
    0x103: [_bits("pad_bottom", 8)],
    0x104: [_count("ifm_depth")],
    0x107: [_choice("upscale", 2, 0, {0: None, 1: "nearest", 2: "zeros"})],
    0x111: [_count("ofm_width")],
    0x112: [_count("ofm_height")],
    0x113: [_count("ofm_depth")],
    0x115: [_count("block_width", 7)],
    0x116: [_count("block_height", 7)],
    0x117: [_count("block_depth", 10)],
    0x120: [_count("kernel_width")],
    0x121: [_count("kernel_height")],
    0x122: [
        _stride("stride_x", 0, 6),
        _stride("stride_y", 1, 9),
        _flag("is_kernel_first", 2),
        _count("dilation_x", 1, 3),
        _count("dilation_y", 1, 4),
    ],
    0x126: [_bits("activation_min", 16)],
    0x127: [_bits("activation_max", 16)],
    0x128: [_bits("weight_region", 3)],
    0x129: [_bits("scale_region", 3)],
    0x12F: [_bits("block_dependency", 3)],
}

_U55_WIDTHS = (8, 16, 32)
_U55_ROUNDINGS = {0: Rounding.DOUBLE, 1: Rounding.TOWARD_ZERO, 2: Rounding.NATURAL}
_U55: _Table = _SHARED | {
    0x105: [
        *_precision("ifm", 2, _U55_WIDTHS),
        _choice("finely_scaled_operand", 2, 8, {0: None, 1: "a", 2: "b"}),
        _choice("operand_rounding", 2, 14, _U55_ROUNDINGS),
    ],
    0x10D: [_bits("input_buffer_end", 6)],
    0x114: [
        *_precision("ofm", 1, _U55_WIDTHS),
        _flag("has_global_scale", 8),
        _choice("ofm_rounding", 2, 14, _U55_ROUNDINGS),
    ],
    0x124: [_choice("accumulator_bits", 2, 0, {0: 32, 1: 40})],
    0x125: [
        _choice("table_slot", 5, 0, {0: None} | {16 + slot: slot for slot in range(8)}),
        _choice("forced_bits", 3, 12, {0: None, 3: 8, 5: 16}),
    ],
    0x12D: [_bits("accumulator_buffer_start", 6)],
    0x130: _dma_region("source"),
    0x131: _dma_region("destination"),
    0x180: [_bits("ifm2_broadcast", 3), _flag("swaps_operands", 6), _flag("ifm2_is_scalar", 7)],
    0x181: [_bits("scalar", 16)],
    0x185: _precision("ifm2", 2, _U55_WIDTHS),
    0x18D: [_bits("input_buffer2_start", 6)],
    HAS_PAYLOAD | 0x24: _scale("ofm", 32),
    HAS_PAYLOAD | 0x25: _scale("operand_a", 32),
    HAS_PAYLOAD | 0x26: [_bits("operand_b_multiplier", 32, _PAYLOAD)],
}

_U65: _Table = _U55 | _range(0x92, "scale1") | {0x123: [_count("cores", 1)]}


def _u85_precision(name: str, size_at: int) -> list[_Field]:
    storage = _choice(f"{name}_storage", 2, 14, {0: "memory", 2: "chain", 3: None})
    return [*_precision(name, size_at, (8, 16, 32, 64)), storage]


def _u85_scale(name: str, roundings: Sequence[Rounding]) -> list[_Field]:
    rounding = _choice(f"{name}_rounding", 3, 13, dict(enumerate(roundings)))
    return [*_scale(name, 31), _bits(f"{name}_double_rounding_shift", 5, 6), rounding]


def _resize_steps(axis: str) -> list[_Field]:
    return [
        _bits(f"resize_{axis}_step_whole", 4),
        _bits(f"resize_{axis}_block_step_whole", 11, 4),
        _bits(f"resize_{axis}_step_part", 11, 16),
        _bits(f"resize_{axis}_block_step_part", 11, 32),
    ]


_U85_ROUNDINGS = (
    Rounding.DOUBLE,
    Rounding.NATURAL,
    Rounding.DOUBLE_UPWARD,
    Rounding.AWAY_FROM_ZERO,
    Rounding.TOWARD_ZERO,
    Rounding.DOWN,
)
_AXIS_ORDERS = {0: (0, 1, 2), 1: (1, 0, 2), 2: (0, 2, 1), 3: (1, 2, 0), 6: (2, 0, 1), 7: (2, 1, 0)}
_TABLE_TYPES = {
    0: None,
    1: ("uint8", "uint8"),
    4: ("int8", "int8"),
    5: ("int8", "int16"),
    7: ("int8", "int32"),
    8: ("int16", "int16"),
    9: ("int16", "int32"),
}
_U85: _Table = _SHARED | {
    **_range(0x92, "weight2"),
    **_range(0x94, "weight3"),
    **_addresses(0x33, "source_row_stride", "source_plane_stride"),
    **_addresses(0x35, "destination_row_stride", "destination_plane_stride", "index_base"),
    **_addresses(0x39, "index_plane_skip"),
    0x105: _u85_precision("ifm", 2),
    0x108: [_bits("ifm_broadcast", 3), _flag("ifm_is_scalar", 3)],
    0x114: [
        *_u85_precision("ofm", 1),
        _flag("has_global_scale", 8),
        _choice("reversed_axis", 2, 9, {0: None, 1: 0, 2: 1, 3: 2}),
        _choice("axis_order", 3, 11, _AXIS_ORDERS),
    ],
    0x124: [
        _choice("accumulator_bits", 2, 0, {0: 32, 1: 48}),
        _choice("accumulator_start", 2, 4, {0: None, 1: "kept", 2: "ifm2"}),
        _flag("withholds_output", 6),
        _choice("microblock_area", 3, 8, dict(enumerate((1, 2, 4, 4, 8, 16)))),
    ],
    0x125: [
        _choice("table_types", 5, 0, _TABLE_TYPES),
        _bits("table_number", 3, 5),
        _flag("skips_clipping", 12),
    ],
    0x12A: [_count("resize_x_parts", 11)],
    0x12B: [_count("resize_y_parts", 11)],
    0x12C: [_bits("resize_x_offset", 12, decode=lambda bits: signed(bits, 12))],
    0x12D: [_bits("resize_y_offset", 12, decode=lambda bits: signed(bits, 12))],
    0x12E: [_flag("has_fast_weights", 0), _flag("has_sparse_weights", 4)],
    0x130: [
        *_dma_region("source"),
        _choice("dma_axes", 2, 9, {0: 1, 1: 2, 2: 3}),
        _flag("source_is_indexed", 11),
    ],
    0x131: [*_dma_region("destination"), _flag("destination_is_indexed", 11)],
    0x132: [_bits("dma_rows", 16)],
    0x133: [_bits("dma_planes", 16)],
    0x134: [_bits("index_region", 3)],
    0x180: [_bits("ifm2_broadcast", 3), _flag("ifm2_is_scalar", 3)],
    0x185: _u85_precision("ifm2", 2),
    HAS_PAYLOAD | 0x24: _u85_scale("ofm", _U85_ROUNDINGS),
    HAS_PAYLOAD | 0x25: _u85_scale("ifm", _U85_ROUNDINGS[:2]),
    HAS_PAYLOAD | 0x26: _u85_scale("ifm2", _U85_ROUNDINGS[:2]),
    HAS_PAYLOAD | 0x27: [_bits("scalar", 32, _PAYLOAD)],
    HAS_PAYLOAD | 0x38: [_bits("index_max", 31, _PAYLOAD)],
    HAS_PAYLOAD | 0x96: _resize_steps("x"),
    HAS_PAYLOAD | 0x97: _resize_steps("y"),
}

_TABLES = {"u55": _U55, "u65": _U65, "u85": _U85}


class Registers(dict[str, Any]):
    """The fields' values by name. Each keeps its value until a command sets it again."""

    def __init__(self, family: str) -> None:
        self._table = _TABLES[family]
        self._decoded: dict[tuple[int, int], dict[str, Any]] = {}
        """The fields of each command seen so far. A long stream repeats the same few settings."""

    def __missing__(self, name: str) -> Any:
        raise SimulationError(f"it needs `{name}`, which no command has set")

    def set(self, code: int, operand: int) -> None:
        if (fields := self._decoded.get((code, operand))) is None:
            fields = self._decoded[code, operand] = self._fields(code, operand)
        self.update(fields)

    def _fields(self, code: int, operand: int) -> dict[str, Any]:
        if code not in self._table:
            raise not_modelled(f"it has the command {code:#06x}")
        fields = {}
        for field in self._table[code]:
            fields[field.name] = field.decode(operand & field.mask)
            operand &= ~field.mask
        if operand:
            raise not_modelled(f"it sets the bits {operand:#x} of the register {code:#06x}")
        return fields
