"""Writes `NAME.c`: the model's calls in order, each under the name of its layer."""

import itertools
from collections.abc import Iterator, Sequence

from lowerdeck.backend import Buffer
from lowerdeck.c_folder.constants import ConstantTable
from lowerdeck.c_folder.library import Library
from lowerdeck.c_folder.plan import (
    FIRST_CHECK_STATUS,
    Argument,
    Call,
    If,
    Plan,
    Pointer,
    Repeat,
    Statement,
    While,
)
from lowerdeck.c_folder.syntax import comment, fill, layer_label, number, string, wrapped
from lowerdeck.c_folder.types import C_TYPES
from lowerdeck.ir import Origin, raw_bytes

_INDENT = 4


def write_source(name: str, plan: Plan, library: Library, constants: ConstantTable) -> str:
    """Return the text of `NAME.c`, and add the constants that it uses to `constants`."""
    writer = _SourceWriter(plan, constants)
    return fill(
        "model.c",
        name=name,
        NAME=name.upper(),
        preamble=library.preamble,
        setup=library.setup,
        scratch_checks=writer.scratch_checks(),
        resets=writer.resets(),
        calls=writer.calls(),
        check_messages=writer.check_messages(),
    )


class _SourceWriter:
    """Writes the bodies of the functions in the template `model.c`."""

    def __init__(self, plan: Plan, constants: ConstantTable) -> None:
        self._plan, self._constants = plan, constants
        self._counters: list[str] = []

    def scratch_checks(self) -> str:
        """Return a size check for each distinct `Scratch`, with its first call's number."""
        checks = {}
        for position, call in enumerate(self._plan.calls, start=1):
            if (scratch := call.scratch) and scratch.size_function and scratch not in checks:
                checks[scratch] = self._statement(
                    "CHECK_SCRATCH", position, scratch.size_function, scratch.arguments, _INDENT
                )
        return "".join(f"{check}\n" for check in checks.values())

    def resets(self) -> str:
        """Return the statements that give each state tensor its initial value."""
        lines = []
        for address, initial in self._plan.state:
            size, start = initial.data.nbytes, self._argument(address)
            if bytes(raw_bytes(initial.data)).strip(b"\0"):
                statement = f"memcpy({start}, {self._constants.array(initial)}, {size});"
            else:
                statement = f"memset({start}, 0, {size});"
            lines.append(f"    {statement} {comment(initial.name)}\n")
        return "".join(lines)

    def check_messages(self) -> str:
        """Return a `case` that gives the message for each check's status."""
        return "".join(
            f"    case {FIRST_CHECK_STATUS - index}: return {string(message)};\n"
            for index, message in enumerate(self._plan.check_messages)
        )

    def calls(self) -> str:
        """Return the calls of `NAME_run`, in their loops and under their layers' comments."""
        lines = self._block(self._plan.statements, itertools.count(1), _INDENT)
        return "".join(f"{line}\n" for line in lines)

    def _block(
        self, statements: Sequence[Statement], numbers: Iterator[int], indent: int
    ) -> Iterator[str]:
        origin: Origin | None = None
        margin = " " * indent
        for each in statements:
            if not isinstance(each, Call):
                yield from self._compound(each, numbers, indent)
                continue
            if not origin or origin.identity is not each.origin.identity:
                origin = each.origin
                yield f"\n{margin}{comment(layer_label(origin))}"
            inner = indent
            for level, count in enumerate(each.loops):
                if count > 1:
                    yield " " * inner + f"for (int i{level} = 0; i{level} < {count}; i{level}++)"
                    inner += _INDENT
            position = next(numbers)
            status = each.failure_status or position
            yield self._statement("CALL", status, each.function, each.arguments, inner, each.loops)

    def _compound(
        self, statement: Repeat | While | If, numbers: Iterator[int], indent: int
    ) -> Iterator[str]:
        margin, inner = " " * indent, indent + _INDENT
        match statement:
            case Repeat():
                step = f"step{len(self._counters) or ''}"
                yield f"{margin}for (int {step} = 0; {step} < {statement.count}; {step}++) {{"
                self._counters.append(step)
                yield from self._block(statement.body, numbers, inner)
                self._counters.pop()
            case While():
                yield f"{margin}while (*{self._argument(statement.condition)}) {{"
                yield from self._block(statement.body, numbers, inner)
            case If():
                yield f"{margin}if (*{self._argument(statement.condition)}) {{"
                yield from self._block(statement.if_true, numbers, inner)
                yield f"{margin}}} else {{"
                yield from self._block(statement.if_false, numbers, inner)
        yield f"{margin}}}"

    def _statement(
        self,
        macro: str,
        status: int,
        function: str,
        arguments: Sequence[Argument],
        indent: int,
        loops: Sequence[int] = (),
    ) -> str:
        texts = [self._argument(each, loops) for each in arguments]
        # By convention a function's first argument is its result.
        if texts and texts[0].startswith("AT(") and texts[0] in texts[1:]:
            texts[0] = texts[0].replace("AT(", "IN_PLACE(", 1)
        return wrapped(f"{macro}({status}, {function}(", texts, "));", indent)

    def _argument(self, argument: Argument, loops: Sequence[int] = ()) -> str:
        match argument:
            case str():
                return argument
            case Pointer():
                return self._pointer(argument, loops)
            case tuple():
                items = ", ".join(self._argument(item, loops) for item in argument)
                if isinstance(argument[0], int):
                    return f"INTS({items})"
                element = "int8_t *" if isinstance(argument[0], Pointer) else "int *const "
                return f"(const {element}[]){{{items}}}"
        return number(argument)

    def _pointer(self, pointer: Pointer, loops: Sequence[int]) -> str:
        """Return the expression for a pointer, in terms of the loop counters that advance it."""
        storage, type = pointer.storage, C_TYPES[pointer.dtype]
        strides = enumerate(zip(pointer.strides, loops, strict=False))
        moves = [(f"i{level}", stride) for level, (stride, count) in strides if count > 1]
        moves += [(step, pointer.step_stride) for step in self._counters[-1:]]
        motion = "".join(
            f" {'+' if stride > 0 else '-'} {abs(stride)} * {name}"
            for name, stride in moves
            if stride
        )
        if isinstance(storage, Buffer):
            return f"AT({type}, {storage.offset + pointer.offset}{motion})"
        array = self._constants.array(storage)
        if motion or pointer.offset:
            array = f"(const void *)((const char *){array} + {pointer.offset}{motion})"
        elif type == C_TYPES[storage.data.dtype] and not pointer.drops_const:
            return array
        return f"({'' if pointer.drops_const else 'const '}{type} *){array}"
