"""What export assumed about dynamic sizes, beyond their ranges.

With `Dim.AUTO` or `Dim.DYNAMIC`, a branch on a size, such as `if n % 2 == 0`, is traced one way
and noted as a guard. The graph is wrong for sizes that break it.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

from torch.export import ExportedProgram

from lowerdeck.errors import LowerdeckError

_SIZE = re.compile(r"L\['(\w+)'\](\S*?)\.size\(\)")
# The inputs' types already say this, by giving both axes one symbol.
_SHARED_SIZE = re.compile(r"\w[^\s*]*\.shape\[\d+\] == \w[^\s*]*\.shape\[\d+\]")


class SizeGuards:
    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        readable = (_SIZE.sub(r"\1\2.shape", guard) for guard in program._guards_code)
        self.conditions = [text for text in readable if not _SHARED_SIZE.fullmatch(text)]

    @functools.cached_property
    def _check(self) -> Any:
        return getattr(self._program.module(), "_guards_fn", None) if self.conditions else None

    def check(self, inputs: Sequence[Any]) -> None:
        try:
            if self._check:
                self._check(*inputs)
        except AssertionError as error:
            raise LowerdeckError(
                "These input sizes break what torch.export assumed when it traced the model "
                f"({error}). Pad the inputs to fit, or compile again with such sizes as the "
                "examples."
            ) from None
