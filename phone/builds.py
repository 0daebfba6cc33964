"""Installs releases of ExecuTorch beside the development one, and builds `runner.cpp` on them."""

import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from packaging.version import Version

_FOLDER = Path(sys.prefix, "share", "executorch-releases")
_SOURCE = Path(__file__).with_name("runner.cpp")
_COUNTER = Path(__file__).with_name("counter.c")
_FLAGS = ["-std=c++17", "-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"]
# Nothing refers to the last two libraries by name: they register themselves when loaded.
_LIBRARIES = [
    "-Wl,--no-as-needed",
    "-lexecutorch",
    "-lexecutorch_threadpool",
    "-lexecutorch_backend_xnnpack",
    "-lexecutorch_kernels_optimized",
]


# The bindings of these releases do not load beside the development version of torch.
_TORCH_FOR = {"1.0.1": "2.9.1", "1.2.0": "2.12.0", "1.3.1": "2.12.0"}


def has_libraries(release: str) -> bool:
    """Return whether a release's wheels hold the C++ libraries that `runner.cpp` links."""
    return Version(release) >= Version("1.5.0")


def bindings_command(release: str) -> list[str]:
    """Return the command that serves `runner.cpp`'s protocol from a release's Python bindings."""
    folders = [_install_release(release, "x86_64"), _SOURCE.parents[1]]
    if version := _TORCH_FOR.get(release):
        folders.append(_install(f"torch-{version}", f"torch=={version}"))
    search_path = f"PYTHONPATH={os.pathsep.join(map(str, folders))}"
    return ["env", search_path, sys.executable, "-m", "phone.bindings"]


def wheel_folder(release: str, architecture: str) -> Path:
    """Install a release's wheel, once, and return the folder with its headers and libraries."""
    return _install_release(release, architecture) / "executorch"


def build_runner(release: str, architecture: str) -> Path:
    """Build `runner.cpp` against a release's libraries, once, and return the executable."""
    package = wheel_folder(release, architecture)
    runner = package.with_name(f"runner-{_digest(_SOURCE)}")
    with FileLock(f"{runner}.lock"):
        if not runner.exists():
            headers, libraries = package / "include", package / "lib"
            paths = [
                f"-isystem{headers}",
                f"-isystem{headers}/executorch/runtime/core/portable_type/c10",
                f"-L{libraries}",
                f"-Wl,-rpath,{libraries}",
            ]
            compiler = f"{architecture}-linux-gnu-g++"
            subprocess.run(
                [compiler, *_FLAGS, *paths, _SOURCE, "-o", runner, *_LIBRARIES], check=True
            )
    return runner


def build_counter() -> Path:
    """Build `counter.c` for the installed QEMU, once, and return the plugin."""
    banner = subprocess.check_output(["qemu-aarch64", "--version"], text=True)
    # QEMU 9 raised the oldest version of the plugin interface that it takes.
    interface = 2 if int(re.findall(r"\d+(?=\.)", banner)[0]) >= 9 else 1
    plugin = _FOLDER / f"counter-{interface}-{_digest(_COUNTER)}.so"
    with FileLock(f"{plugin}.lock"):
        if not plugin.exists():
            flags = ["-O2", "-shared", "-fPIC", f"-DINTERFACE_VERSION={interface}"]
            subprocess.run(["cc", *flags, _COUNTER, "-o", plugin], check=True)
    return plugin


def _digest(source: Path) -> str:
    return hashlib.sha256(source.read_bytes()).hexdigest()[:12]


def _install_release(release: str, architecture: str) -> Path:
    platform = f"--platform=manylinux_2_28_{architecture}"
    return _install(f"{release}-{architecture}", "--no-deps", platform, f"executorch=={release}")


def _install(name: str, *arguments: str) -> Path:
    """Install packages with pip into a folder of their own, once, and return the folder."""
    folder = _FOLDER / name
    with FileLock(f"{folder}.lock"):
        if not (stamp := folder / "installed").exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--upgrade"]
            subprocess.run([*pip, f"--target={folder}", *arguments], check=True)
            stamp.touch()
    return folder
