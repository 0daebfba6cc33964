"""Lowers loops to backward jumps, so that a file does not grow with their number of steps."""

from collections.abc import Sequence

from lowerdeck.backend import lowering
from lowerdeck.ir import Dim, Node, Symbol, TensorType, dims, ops
from lowerdeck.pte.emitter import KernelEmitter
from lowerdeck.pte.kernel_rules import not_quantized
from lowerdeck.pte.plan import Label, Slot, TensorSlot
from lowerdeck.pte.steps import NestedEmitter

_BLOCK_STEPS = 16
"""How many small steps run between two jumps, to share the cost of counting and copying."""
_SHORT_BLOCK_STEPS = 4
"""The same for the rows that a dynamic number of steps leaves after the last whole block."""
_LARGEST_BLOCK_BYTES = 1 << 18
"""The most memory for the rows of one block. Steps with larger rows dwarf that cost anyway."""


@lowering(ops.while_loop, exempt_from=[not_quantized], note="Jumps.")
def while_loop_by_jumps(nested: NestedEmitter, node: Node) -> None:
    """Emit the body once, with the carried values in slots that each step overwrites."""
    out = nested.tensors
    invariant = list(map(out.slot, node.inputs[node.attrs.carried :]))
    carried = _carried_slots(out, node)
    with out.plan.loop(goes_on=carried[0]):
        nested.run(node.attrs.body, [*carried, *invariant], carried, writable=carried)


@lowering(ops.scan, exempt_from=[not_quantized], note="Jumps, for any number of steps.")
def scan_by_repeated_calls(nested: NestedEmitter, node: Node) -> None:
    """Lower a `scan` to a counted loop, which calls the body's delegates again for each step."""
    _Scan(nested, node).emit()


def _carried_slots(out: KernelEmitter, loop: Node) -> list[TensorSlot]:
    """Return a slot for each carried value that holds its initial value, and may be overwritten."""
    operands = loop.inputs
    return [
        out.overwritable(operands[i], y, also_read=operands[:i] + operands[i + 1 :])
        for i, y in enumerate(loop.outputs[: loop.attrs.carried])
    ]


class _Scan:
    """Emits one `scan`.

    A tensor's address is fixed in the file, so a loop must copy each row in and out, and each
    carried value back. That would slow a small recurrent step noticeably. A loop over such steps
    therefore copies blocks of rows, within which each step reads and writes views.
    """

    def __init__(self, nested: NestedEmitter, node: Node) -> None:
        self._nested, self._out, self._node = nested, nested.tensors, node
        start, stop = node.attrs.carried, node.attrs.carried + node.attrs.sequences
        self._steps: Dim = node.inputs[start].shape[0]
        self._xs = list(map(self._out.slot, node.inputs[start:stop]))
        self._invariant = list(map(self._out.slot, node.inputs[stop:]))
        self._ys = list(map(self._out.result, node.outputs[start:]))

    def emit(self) -> None:
        out, node, steps = self._out, self._node, self._steps
        for y in self._ys:
            if not y.type.is_static:
                out.resize(y, y.type.shape)
        if not self._runs_in_blocks():
            self._loop(_carried_slots(out, node), 0, steps, block=None)
            return
        # A constant has no views at offsets.
        self._xs = [x if x.buffer else out.copy(x, into=x.type) for x in self._xs]
        if isinstance(steps, int) and 0 < steps <= _BLOCK_STEPS:
            count = node.attrs.carried
            finals = [out.result(y) if y.users else None for y in node.outputs[:count]]
            initial = list(map(out.slot, node.inputs[:count]))
            self._run_on_views(initial, finals, self._xs, self._ys, range(steps))
            return
        carried, blocks = _carried_slots(out, node), steps // _BLOCK_STEPS
        if node.attrs.reverse:
            self._remaining_steps(carried, blocks * _BLOCK_STEPS)
        self._loop(carried, 0, blocks, _BLOCK_STEPS)
        if not node.attrs.reverse:
            self._remaining_steps(carried, blocks * _BLOCK_STEPS)

    def _runs_in_blocks(self) -> bool:
        rows = list(map(_row_type, (*self._xs, *self._ys)))
        is_small = _BLOCK_STEPS * sum(row.max_bytes for row in rows) <= _LARGEST_BLOCK_BYTES
        are_static = all(row.is_static for row in rows)
        return is_small and are_static and self._nested.is_few_calls(self._node.attrs.body)

    def _remaining_steps(self, carried: Sequence[TensorSlot], start: Dim) -> None:
        """Emit the steps for the rows after the last whole block."""
        if isinstance(start, int) and isinstance(self._steps, int):
            self._run_on_views(carried, carried, self._xs, self._ys, range(start, self._steps))
            return
        blocks = self._steps // _SHORT_BLOCK_STEPS
        loops = [
            (start // _SHORT_BLOCK_STEPS, blocks, _SHORT_BLOCK_STEPS),
            (blocks * _SHORT_BLOCK_STEPS, self._steps, None),
        ]
        for first, stop, block in reversed(loops) if self._node.attrs.reverse else loops:
            self._loop(carried, first, stop, block)

    def _loop(
        self, carried: Sequence[TensorSlot], start: Dim, stop: Dim, block: int | None
    ) -> None:
        """Emit a loop over some rows, or over some blocks of `block` rows."""
        out, body, count = self._out, self._node.attrs.body, self._node.attrs.carried
        if dims.upper(stop - start) < 1:
            return
        sources = [out.view(x, _blocks_of(x, block)) if block else x for x in self._xs]
        targets = [self._growing_view(y, block) for y in self._ys]
        with out.plan.counting(start, stop, self._node.attrs.reverse) as index:
            xs = [out.call("select_copy.int_out", x, 0, index, into=_row_type(x)) for x in sources]
            ys = [out.result(_row_type(y)) for y in targets]
            if block:
                self._run_on_views(carried, carried, xs, ys, range(block))
            else:
                # A row that is carried too is computed there, and so need not be copied twice.
                kept = dict(zip(body.outputs, carried, strict=False))
                pairs = list(zip(body.outputs[count:], ys, strict=True))
                wanted = [*carried, *(None if y in kept else slot for y, slot in pairs)]
                self._nested.run(body, [*carried, *xs, *self._invariant], wanted, carried)
                ys = [kept.get(y, slot) for y, slot in pairs]
            for target, row in zip(targets, ys, strict=True):
                self._store_row(target, row, index)

    def _run_on_views(
        self,
        initial: Sequence[TensorSlot],
        finals: Sequence[TensorSlot | None],
        xs: Sequence[TensorSlot],
        ys: Sequence[TensorSlot],
        rows: range,
    ) -> None:
        """Emit a step for each of these rows, which reads and writes them where they lie."""
        out, current, count = self._out, initial, len(initial)
        order = rows[::-1] if self._node.attrs.reverse else rows
        for row in order:
            x_rows, y_rows = (
                [out.view(x, _row_type(x), offset=row * _row_type(x).max_bytes) for x in side]
                for side in (xs, ys)
            )
            ends = finals if row == order[-1] else [None] * count
            inputs = [*current, *x_rows, *self._invariant]
            writable = [slot for slot in ends if slot]
            results = self._nested.run(self._node.attrs.body, inputs, [*ends, *y_rows], writable)
            current = results[:count]

    def _growing_view(self, stacked: TensorSlot, block: int | None) -> TensorSlot:
        """Return a view of a result as rows or blocks, whose number the storing kernel may set."""
        type = _blocks_of(stacked, block) if block else stacked.type
        length = dims.of(Symbol("rows", 0, type.max_shape[0]))
        resizable = type.with_shape((length, *type.shape[1:]))
        view = self._out.plan.tensor(resizable, stacked.buffer, stacked.offset)
        if not _row_type(stacked).is_static:
            self._out.resize(view, type.shape)
        return view

    def _store_row(self, target: TensorSlot, row: TensorSlot, index: Slot) -> None:
        plan, elements, end = self._out.plan, dims.product(row.type.shape), Label()
        # The kernel divides by the row's size.
        if dims.lower(elements) < 1:
            plan.jump(end, unless=plan.compare("ge", plan.size(elements), plan.literal(1)))
        plan.call_kernel("executorch_prim::et_copy_index.tensor", [target, row, index])
        plan.place(end)


def _row_type(sequence: TensorSlot) -> TensorType:
    return sequence.type.with_shape(sequence.type.shape[1:])


def _blocks_of(sequence: TensorSlot, block: int) -> TensorType:
    """Return the static type of all the whole blocks that a sequence may have."""
    length, *row = sequence.type.max_shape
    return sequence.type.with_shape((length // block, block, *row))
