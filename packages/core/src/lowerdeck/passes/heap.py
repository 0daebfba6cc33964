"""Gives the memory of freed temporaries back to the operating system."""

import ctypes
import sys

from lowerdeck.ir import Node

_LARGE_CONSTANT_BYTES = 1 << 20
# Only glibc has this function, and only glibc needs it.
_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_temporaries(layer: Node) -> None:
    """Release the freed copies that working on a layer's weights has left, if those are large.

    glibc seldom reuses a freed tensor for another of the same size, since aligning takes a little
    more room. A loop over layers would otherwise come to hold a dead copy of each one's weights.
    """
    sizes = (x.type.max_bytes for x in layer.inputs if x.is_constant)
    if _TRIM and max(sizes, default=0) >= _LARGE_CONSTANT_BYTES:
        _TRIM(0)
