"""Operations on one or two tensors, element by element."""

from collections.abc import Callable

import numpy as np

from lowerdeck_ethosu.simulator.arithmetic import Array, Rounding, Scale, signed
from lowerdeck_ethosu.simulator.errors import SimulationError, not_modelled
from lowerdeck_ethosu.simulator.memory import as_element, zero_point
from lowerdeck_ethosu.simulator.output import Stage, with_output_stage
from lowerdeck_ethosu.simulator.state import Reader, State, Step

_Function = Callable[..., Array]

_U55_MODES = {
    0: "multiply",
    1: "add",
    2: "subtract",
    3: "minimum",
    4: "maximum",
    6: "absolute",
    7: "leading_zeros",
    8: "shift_right",
    9: "shift_left",
}
_U85_MODES = _U55_MODES | {
    10: "shift_right_logical",
    11: "divide",
    16: "equal",
    17: "not_equal",
    18: "greater_equal",
    19: "greater",
    33: "and",
    34: "or",
    35: "xor",
    36: "not",
    42: "and_not",
}
_UNARY = {"absolute", "leading_zeros", "not"}
_U55_SCALED_RESULTS = {"multiply", "add", "subtract", "absolute"}
_U85_UNSCALED_OPERANDS = {"multiply", "divide", "leading_zeros", "not"}
_SHIFTS = {"shift_right", "shift_left", "shift_right_logical"}


def _comparison(compare: _Function) -> _Function:
    """Wrap a comparison so that true has all bits set, as on the NPU."""
    return lambda a, b: -compare(a, b).astype(np.int64)


def _divide(a: Array, b: Array) -> Array:
    if not b.all():
        raise not_modelled("it divides by zero")
    quotient: Array = abs(a) // abs(b)
    return np.where((a < 0) == (b < 0), quotient, -quotient)


def _checked_shifts(counts: Array, limit: int) -> Array:
    if not 0 <= counts.min() <= counts.max() < limit:
        raise not_modelled(
            f"it shifts by {counts.min() if counts.min() < 0 else counts.max()} bits"
        )
    return counts


_FUNCTIONS: dict[str, _Function] = {
    "multiply": np.multiply,
    "add": np.add,
    "subtract": np.subtract,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "absolute": np.abs,
    "leading_zeros": lambda a: np.where(a < 0, 0, 32 - np.frexp(a)[1]).astype(np.int64),
    "shift_left": lambda a, b: signed(a << _checked_shifts(b, 32), 32),
    "divide": _divide,
    "equal": _comparison(np.equal),
    "not_equal": _comparison(np.not_equal),
    "greater_equal": _comparison(np.greater_equal),
    "greater": _comparison(np.greater),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "and_not": lambda a, b: a & ~b,
}


def elementwise(state: State, code: int) -> Step:
    modes = _U85_MODES if state.is_u85 else _U55_MODES
    if code not in modes:
        raise not_modelled(f"it has the elementwise operation {code}")
    if state.registers["upscale"]:
        raise not_modelled("it upscales the input of an elementwise operation")
    mode = modes[code]
    names = ("ifm",) if mode in _UNARY else ("ifm", "ifm2")
    operands = [_operand(state, name) for name in names]
    if state.is_u85:
        before, after = _u85_scales(state, mode, names)
    else:
        before, after = _u55_scales(state, mode, names)
        if len(names) == 2 and state.registers["swaps_operands"]:
            operands.reverse()
    function, inputs = _function(state, mode), list(zip(before, operands, strict=True))
    return with_output_stage(
        state, lambda: after(function(*[scale(read()) for scale, read in inputs]))
    )


def _function(state: State, mode: str) -> _Function:
    rounding, mask = state.registers["ofm_rounding"], (1 << state.registers["ifm_bits"]) - 1
    if mode == "shift_right":
        return lambda a, b: Scale(1, _checked_shifts(b, 64), rounding)(a)
    if mode == "shift_right_logical":
        return lambda a, b: (a & mask) >> _checked_shifts(b, 32)
    return _FUNCTIONS[mode]


def _operand(state: State, name: str) -> Reader:
    registers = state.registers
    if registers[f"{name}_bits"] > 32:
        raise SimulationError(f"its `{name}` has 64 bits, and an elementwise operand at most 32")
    if registers.get(f"{name}_is_scalar"):
        width = registers[f"{name}_bits"] if state.is_u85 else 16
        value = as_element(registers, name, registers["scalar"], width)
        scalar = np.full((1, 1, 1), value - zero_point(registers, name), np.int64)
        return lambda: scalar
    broadcast = registers.get(f"{name}_broadcast", 0)
    height, width, depth = (
        1 if broadcast >> axis & 1 else size for axis, size in enumerate(state.output_shape)
    )
    return state.input(name, (height, width, depth))


def _unchanged(values: Array) -> Array:
    return values


def _u85_scales(state: State, mode: str, names: tuple[str, ...]) -> tuple[list[Stage], Stage]:
    """Return the scaling stage of each operand, and that of the result."""
    is_unscaled = mode in _U85_UNSCALED_OPERANDS | _SHIFTS
    before: list[Stage] = [_unchanged if is_unscaled else state.scale(name) for name in names]
    if mode in _SHIFTS:
        return before, _unchanged
    # A 32-bit product uses the multiplier itself, so only the shift applies to its result.
    is_32_bit_product = mode == "multiply" and state.registers["ifm_bits"] == 32
    return before, state.scale("ofm", has_multiplier=not is_32_bit_product)


def _u55_scales(state: State, mode: str, names: tuple[str, ...]) -> tuple[list[Stage], Stage]:
    is_32_bit = state.registers["ifm_bits"] == 32
    before: list[Stage] = [_unchanged for _ in names]
    if mode in ("add", "subtract"):
        before = _u55_addend_scales(state) or before
    if mode in _U55_SCALED_RESULTS:
        return before, state.scale("ofm", has_multiplier=not is_32_bit)
    return before, _unchanged


def _u55_addend_scales(state: State) -> list[Stage]:
    """Return the scaling stages for the operands of an addition or a subtraction.

    Either both have a 16-bit multiplier, or one has a full scale and the other a fixed one.
    """
    registers = state.registers
    bits, fine_operand = registers["ifm_bits"], registers["finely_scaled_operand"]
    if bits == 32:
        if fine_operand:
            raise not_modelled("it scales a 32-bit addend")
        return []
    if not fine_operand:
        multipliers = (registers[f"operand_{each}_multiplier"] & 0xFFFF for each in "ab")
        return [Scale(multiplier, 0, Rounding.DOWN) for multiplier in multipliers]
    headroom = 20 if bits == 8 else 15
    fine = Scale(
        registers["operand_a_multiplier"],
        registers["operand_a_shift"],
        registers["operand_rounding"],
        headroom,
    )
    fixed = Scale(1 << headroom - 1, 0, Rounding.DOWN)
    return [fine, fixed] if fine_operand == "a" else [fixed, fine]
