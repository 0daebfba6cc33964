"""Which release of the ExecuTorch runtime a file needs."""

from collections.abc import Iterable

from packaging.version import Version

_FIRST_RELEASE_WITH_KERNEL = {"aten::_adaptive_avg_pool2d.out": "1.3.1"}
"""The kernels that Lowerdeck calls and that the oldest supported release lacks."""


def minimum_runtime(delegate_release: str, kernels: Iterable[str]) -> str:
    """The oldest release that runs a delegate's payloads and has all of these kernels."""
    releases = [_FIRST_RELEASE_WITH_KERNEL.get(kernel, delegate_release) for kernel in kernels]
    return f"ExecuTorch {max([delegate_release, *releases], key=Version)}"
