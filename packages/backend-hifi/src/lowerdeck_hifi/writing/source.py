"""The model's `.c` file: its calls in order, under their layers' names."""

import itertools
from collections.abc import Iterator, Sequence

from lowerdeck.backend import Buffer
from lowerdeck.ir import Origin, raw_bytes
from lowerdeck_hifi.calls import FIRST_CHECK_STATUS, NNLIB_PREFIX, Argument, Call, Pointer, Repeat
from lowerdeck_hifi.emitter import Plan
from lowerdeck_hifi.writing.constants import ConstantTable
from lowerdeck_hifi.writing.text import c_type, comment, label, number, string, wrapped

_INDENT = 4
_RELEASES = "Needs nnlib 5.1.0 (HiFi 4) or 4.1.0 (HiFi 5)."


class SourceWriter:
    """Gives the bodies of the functions in the template `model.c`."""

    def __init__(self, plan: Plan, constants: ConstantTable) -> None:
        self._plan, self._constants = plan, constants

    def scratch_checks(self) -> str:
        # Calls with the same shapes need only one check, which names the first of them.
        first = {}
        for position, call in enumerate(self._plan.calls, start=1):
            if call.scratch and call.scratch not in first:
                first[call.scratch] = position
        return "".join(
            self._statement("CHECK_SCRATCH", position, each.getsize, each.arguments, _INDENT) + "\n"
            for each, position in first.items()
        )

    def nnlib_functions(self) -> str:
        """A use of each, whose comment a compiler prints with the error if it is not declared."""
        calls = self._plan.calls
        names = {call.function for call in calls if call.is_in_nnlib}
        names |= {call.scratch.getsize for call in calls if call.scratch}
        return "".join(f"    (void){name}; {comment(_RELEASES)}\n" for name in sorted(names))

    def resets(self) -> str:
        lines = []
        for place, initial in self._plan.state:
            size, start = initial.data.nbytes, self._argument(place)
            if bytes(raw_bytes(initial.data)).strip(b"\0"):
                statement = f"memcpy({start}, {self._constants.array(initial)}, {size});"
            else:
                statement = f"memset({start}, 0, {size});"
            lines.append(f"    {statement} {comment(initial.name)}\n")
        return "".join(lines)

    def check_messages(self) -> str:
        return "".join(
            f"    case {FIRST_CHECK_STATUS - index}: return {string(message)};\n"
            for index, message in enumerate(self._plan.check_messages)
        )

    def calls(self) -> str:
        lines = self._block(self._plan.statements, itertools.count(1), _INDENT)
        return "".join(f"{line}\n" for line in lines)

    def _block(
        self, statements: Sequence[Call | Repeat], numbers: Iterator[int], indent: int
    ) -> Iterator[str]:
        origin: Origin | None = None
        margin = " " * indent
        for each in statements:
            if isinstance(each, Repeat):
                yield f"{margin}for (int step = 0; step < {each.count}; step++) {{"
                yield from self._block(each.body, numbers, indent + _INDENT)
                yield f"{margin}}}"
                continue
            if not origin or origin.identity is not each.origin.identity:
                origin = each.origin
                yield f"\n{margin}{comment(label(origin))}"
            inner = indent
            for level, count in enumerate(each.loops):
                if count > 1:
                    yield " " * inner + f"for (int i{level} = 0; i{level} < {count}; i{level}++)"
                    inner += _INDENT
            position = next(numbers)
            status = each.failure_status or position
            yield self._statement("CALL", status, each.function, each.arguments, inner, each.loops)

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
        if function.startswith(NNLIB_PREFIX) and macro == "CALL" and texts[0] in texts[1:]:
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
        storage, type = pointer.storage, c_type(pointer.dtype)
        strides = enumerate(zip(pointer.strides, loops, strict=False))
        moves = [(f"i{level}", stride) for level, (stride, count) in strides if count > 1]
        moves.append(("step", pointer.step_stride))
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
        elif type == c_type(storage.data.dtype) and not pointer.drops_const:
            return array
        return f"({'' if pointer.drops_const else 'const '}{type} *){array}"
