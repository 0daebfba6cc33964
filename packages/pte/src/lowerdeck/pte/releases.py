"""Finds the oldest release of the ExecuTorch runtime that runs a file."""

from collections.abc import Iterable

from packaging.version import Version

_FIRST_RELEASE_WITH_KERNEL = {"aten::_adaptive_avg_pool2d.out": "1.3.1"}
"""The kernels that Lowerdeck calls and that the oldest supported release lacks."""


def minimum_runtime(delegate_release: str, kernels: Iterable[str]) -> str:
    """Return the oldest release, from `delegate_release` on, that has all of the `kernels`."""
    releases = [_FIRST_RELEASE_WITH_KERNEL.get(kernel, delegate_release) for kernel in kernels]
    return f"ExecuTorch {max([delegate_release, *releases], key=Version)}"
