"""The lowerings of branches and loops, for any target whose files are `.pte`."""

from collections.abc import Sequence
from dataclasses import replace

from lowerdeck.backend import Lowering, SupportRule
from lowerdeck.pte.branches import cond_by_jumps
from lowerdeck.pte.loops import scan_by_repeated_calls, while_loop_by_jumps


def control_flow_lowerings(exempt_from: Sequence[SupportRule] = ()) -> list[Lowering]:
    """Return lowerings of `cond`, `while_loop` and `scan` to the jumps of a `.pte`.

    The delegate never sees these nodes, so exempt them from the target's rules on its tensors.
    """
    entries = cond_by_jumps, while_loop_by_jumps, scan_by_repeated_calls
    return [replace(entry, exempt_from=exempt_from) for entry in entries]
