"""Counts the instructions of one inference on an Arm core, under QEMU."""

import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from phone import builds
from phone.process import ARM_LIBRARIES, Phone, Settings

_XNNPACK = "lib/libexecutorch_backend_xnnpack.so"
# The encodings of a float32 vector's FMLA by one element, and of NOP.
_PRODUCT_MASK, _PRODUCT, _NO_OPERATION = 0xBFC0F400, 0x0F801000, 0xD503201F


@dataclass(frozen=True)
class Core:
    """An Arm core. XNNPACK picks its kernels by both the core's extensions and its part number."""

    name: str
    cpu: str
    """The QEMU processor that has the core's extensions."""
    part: int


IN_ORDER = Core("Cortex-A53", "cortex-a53", 0xD03)
"""A core with neither the dot-product extension nor i8mm."""
DOT_PRODUCT = Core("Cortex-A76", "cortex-a76", 0xD0B)
# Most phones with this core have SVE switched off, and the core has no SME.
I8MM = Core("Cortex-A710", "max,sve=off,sme=off,pauth=off", 0xD47)


class Count(NamedTuple):
    """The instructions of one call, and how many of them are of the two int8 extensions."""

    instructions: int
    dot_products: int
    matrix_products: int


class CountingPhone(Phone):
    """A phone with one Arm core, which counts the instructions that it executes.

    QEMU takes long over float products. With `skips_products`, those of XNNPACK's matrix kernels
    are replaced by no-ops. Results are then wrong, but XNNPACK takes the same instructions, since
    it does not branch on values. Kernels outside the delegate may take a few more or fewer.
    """

    # Filling freed memory with junk would add to the counts.
    tunables = ""

    def __init__(self, core: Core, skips_products: bool = True) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="lowerdeck-count-")
        root = Path(self._folder.name)
        self._counts = root / "counts"
        _write_system_files(root, core)
        plugin = f"{builds.build_counter()},to={self._counts}"
        settings = Settings(core.cpu, qemu_options=("-L", str(root), "-plugin", plugin))
        if skips_products:
            library = builds.wheel_folder(settings.release, "aarch64") / _XNNPACK
            _write_without_products(library, root / library.relative_to("/"))
        super().__init__(settings)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self._folder.cleanup()

    def count(self, path: Path, inputs: Sequence[Any]) -> Count:
        """Count the second call of a file's `forward`, since the first also prepares operators."""
        with self.open(path, "mapping") as module:
            module.run("forward", *inputs, repeats=2)
        return Count(*map(int, self._counts.read_text().split()))


def _write_system_files(root: Path, core: Core) -> None:
    """Fill the folder that QEMU looks in first, so that the runtime sees the core, not the host."""
    (root / "lib").symlink_to(ARM_LIBRARIES / "lib")
    identity = {
        "processor": 0,
        "CPU implementer": "0x41",
        "CPU architecture": 8,
        "CPU variant": "0x0",
        "CPU part": f"{core.part:#x}",
        "CPU revision": 0,
    }
    (root / "proc").mkdir()
    (root / "proc/cpuinfo").write_text("".join(f"{k}\t: {v}\n" for k, v in identity.items()))
    (processors := root / "sys/devices/system/cpu").mkdir(parents=True)
    for name in ("possible", "present", "online"):
        (processors / name).write_text("0\n")


def _write_without_products(library: Path, copy: Path) -> None:
    """Write a copy of a library whose code has a no-op in place of each product by one element."""
    headers = subprocess.check_output(["aarch64-linux-gnu-objdump", "-h", library], text=True)
    _, size, _, _, offset = headers[headers.index(".text") :].split()[:5]
    content = bytearray(library.read_bytes())
    code = np.frombuffer(content, "<u4", int(size, 16) // 4, int(offset, 16))
    code[code & _PRODUCT_MASK == _PRODUCT] = _NO_OPERATION
    copy.parent.mkdir(parents=True)
    copy.write_bytes(content)
