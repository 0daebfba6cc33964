"""Describes the machine and the software that figures are measured with."""

import platform
from importlib.metadata import version

import cpuinfo  # type: ignore[import-untyped]
import psutil

_PACKAGES = (
    "lowerdeck",
    "torch",
    "executorch",
    "onnxruntime",
    "openvino",
    "ai-edge-litert",
    "ethos-u-vela",
    "tosa-tools",
)
_VECTOR_EXTENSIONS = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "Neon"}
"""Vector extensions by their flags, the widest first."""


def processor() -> str:
    """Return the processor's name and its widest vector extension, which decides the kernels."""
    cpu = cpuinfo.get_cpu_info()
    flags = cpu.get("flags", ())
    widest = next((name for flag, name in _VECTOR_EXTENSIONS.items() if flag in flags), cpu["arch"])
    has_vnni = any(flag.endswith("vnni") for flag in flags)
    return f"{cpu['brand_raw']} ({widest}{' with VNNI' if has_vnni else ''})"


def description() -> dict[str, str]:
    return {
        "Processor": processor(),
        "Logical cores": str(psutil.cpu_count()),
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "System": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "Packages": ", ".join(f"{name} {version(name)}" for name in _PACKAGES),
    }
