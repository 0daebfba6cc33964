"""The pass manager: runs named passes in order, and times, checks and dumps each."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from lowerdeck.errors import InvalidGraphError, LowerdeckError
from lowerdeck.ir import Module, check_graph
from lowerdeck.ir.text import format_module


class HasModule(Protocol):
    module: Module


Context = TypeVar("Context", bound=HasModule)


@dataclass(frozen=True)
class Pass(Generic[Context]):
    """A named step of the pipeline. `run` takes the compilation and changes it in place."""

    name: str
    run: Callable[[Context], object]
    dump: Callable[[Context], str] | None = None
    """Returns the text to dump after the pass, if its result is something other than the module."""


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Pause garbage collection.

    With torch loaded, one full collection takes longer than compiling a small model.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Pipeline(Generic[Context]):
    """The passes of a compilation, in running order. Plugins insert and remove passes by name."""

    def __init__(self, passes: Iterable[Pass[Context]], first_number: int = 0) -> None:
        self._passes, self._first_number = list(passes), first_number

    def __iter__(self) -> Iterator[Pass[Context]]:
        return iter(self._passes)

    def insert_before(self, name: str, new: Pass[Context]) -> None:
        """Insert a pass just before the pass called `name`."""
        self._passes.insert(self._position(name), new)

    def insert_after(self, name: str, new: Pass[Context]) -> None:
        """Insert a pass just after the pass called `name`."""
        self._passes.insert(self._position(name) + 1, new)

    def remove(self, name: str) -> None:
        """Remove the pass called `name`."""
        del self._passes[self._position(name)]

    def up_to(self, name: str) -> "Pipeline[Context]":
        """Return a pipeline of the passes up to and including the pass called `name`."""
        return Pipeline(self._passes[: self._position(name) + 1])

    def after(self, name: str) -> "Pipeline[Context]":
        """Return a pipeline of the passes that follow `name`. Their dumps keep their numbers."""
        start = self._position(name) + 1
        return Pipeline(self._passes[start:], self._first_number + start)

    def _position(self, name: str) -> int:
        names = [each.name for each in self._passes]
        if name not in names:
            raise LowerdeckError(f"There is no pass `{name}`. The passes are: {', '.join(names)}.")
        return names.index(name)

    @without_collection()
    def run(
        self, context: Context, *, check: bool = False, dump_to: Path | None = None
    ) -> dict[str, float]:
        """Run every pass, and return the seconds that each took.

        `check` verifies the IR after each pass, and `dump_to` is a folder for each pass's result.
        """
        seconds: dict[str, float] = {}
        for number, each in enumerate(self._passes, self._first_number):
            start = time.perf_counter()
            each.run(context)
            seconds[each.name] = seconds.get(each.name, 0.0) + time.perf_counter() - start
            if dump_to:
                text = each.dump(context) if each.dump else format_module(context.module)
                _write_dump(dump_to / f"{number:02}-{each.name}.txt", text)
            for method in context.module.methods.values() if check else ():
                try:
                    check_graph(method.graph)
                except InvalidGraphError as error:
                    raise InvalidGraphError(f"After the pass `{each.name}`: {error}") from None
        return seconds


def _write_dump(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise LowerdeckError(f"Cannot write the dump {path}: {error.strerror}.") from error
