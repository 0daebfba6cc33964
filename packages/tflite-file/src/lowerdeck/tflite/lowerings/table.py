"""Declares a lowering once, with the types and the rules that each runtime's kernel has."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lowerdeck.backend import DataRule, Lowering, SupportRule
from lowerdeck.ir import Node, Op, Value, dtype_name
from lowerdeck.tflite.emitter import Emitter
from lowerdeck.tflite.runtimes import Runtime

Emit = Callable[[Emitter, Node], None]


class Data(enum.Flag):
    """The kinds of elements that a kernel may take. A quantized kind has one scale."""

    NONE = 0
    FLOAT32 = enum.auto()
    FLOAT16 = enum.auto()
    BOOL = enum.auto()
    UINT8 = enum.auto()
    INT8 = enum.auto()
    INT16 = enum.auto()
    INT32 = enum.auto()
    INT64 = enum.auto()
    QUANTIZED_UINT8 = enum.auto()
    QUANTIZED_INT8 = enum.auto()
    QUANTIZED_INT16 = enum.auto()


FLOAT = Data.FLOAT32
INTEGERS = Data.INT32 | Data.INT64
REAL_8 = FLOAT | Data.QUANTIZED_INT8
REAL_16 = REAL_8 | Data.QUANTIZED_INT16
PLAIN = FLOAT | INTEGERS | Data.BOOL | Data.UINT8 | Data.INT8 | Data.INT16


def kind_of(value: Value) -> Data:
    """Return the kind of a value's elements, which is `NONE` if no kernel takes them."""
    quant, name = value.quant, dtype_name(value.dtype).upper()
    if quant and not quant.is_per_tensor:
        return Data.NONE
    is_scaled = quant and not value.dtype.is_floating_point
    return Data.__members__.get(f"QUANTIZED_{name}" if is_scaled else name, Data.NONE)


def _describe(kinds: Data) -> str:
    *others, last = (str(each.name).lower().replace("_", " ") for each in kinds)
    return f"{', '.join(others)} or {last}" if others else last


def _data_rule(allowed: Data, operands: slice) -> SupportRule:
    def check(node: Node) -> str | None:
        data = node.inputs[operands]
        for x in data:
            if not kind_of(x) & allowed:
                return f"it is {x.type}" if x.quant else f"it is {dtype_name(x.dtype)}"
        real = [x for x in (*data, *node.outputs) if x.quant or x.dtype == torch.float32]
        is_mixed = len({x.quant is None for x in real}) > 1
        return "only some of its tensors are quantized" if is_mixed else None

    return DataRule(f"The data is {_describe(allowed)}.", check)


@dataclass(frozen=True)
class Builtin:
    """A lowering in its form for each runtime. It is None for a runtime that lacks the kernel."""

    litert: Lowering | None
    micro: Lowering | None


def builtin(
    *ops: Op,
    litert: Data = Data.NONE,
    micro: Data = Data.NONE,
    data: slice = slice(None),
    rules: Sequence[SupportRule] = (),
    litert_rules: Sequence[SupportRule] = (),
    micro_rules: Sequence[SupportRule] = (),
    exempt_from: Sequence[SupportRule] = (),
    note: str = "",
) -> Callable[[Emit], Builtin]:
    """Return a decorator that makes a function a lowering for the runtimes that have data for it.

    `data` selects the operands that must be of those kinds.
    """

    def decorate(emit: Emit) -> Builtin:
        def variant(kinds: Data, own_rules: Sequence[SupportRule]) -> Lowering | None:
            if not kinds:
                return None
            type_rules = [] if data == NO_OPERANDS else [_data_rule(kinds, data)]
            return Lowering(ops, emit, [*type_rules, *rules, *own_rules], exempt_from, note)

        return Builtin(variant(litert, litert_rules), variant(micro, micro_rules))

    return decorate


FIRST_OPERAND = slice(1)
NO_OPERANDS = slice(0)
"""The `data` of a lowering whose own rules say which types it takes."""


def lowerings_for(runtime: Runtime, *modules: object) -> list[Lowering]:
    """Return a runtime's lowerings from the `Builtin`s and lists of them that modules hold."""
    held = (item for module in modules for item in vars(module).values())
    flat = (each for item in held for each in (item if isinstance(item, list) else [item]))
    builtins = (each for each in flat if isinstance(each, Builtin))
    variants = (each.micro if runtime.is_micro else each.litert for each in builtins)
    return list(filter(None, variants))
