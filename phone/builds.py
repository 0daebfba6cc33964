"""Installs releases of ExecuTorch beside the development one, and builds `runner.cpp` on them."""

import hashlib
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

_FOLDER = Path(sys.prefix, "share", "executorch-releases")
_SOURCE = Path(__file__).with_name("runner.cpp")
_FLAGS = ["-std=c++17", "-DC10_USING_CUSTOM_GENERATED_MACROS", "-DET_EVENT_TRACER_ENABLED"]
# Nothing refers to the last two by name: they register themselves as they are loaded.
_LIBRARIES = [
    "-Wl,--no-as-needed",
    "-lexecutorch",
    "-lexecutorch_threadpool",
    "-lexecutorch_backend_xnnpack",
    "-lexecutorch_kernels_optimized",
]


def install_release(release: str, architecture: str = "x86_64") -> Path:
    """The folder that holds the package `executorch` of a release, without its dependencies."""
    folder = _FOLDER / f"{release}-{architecture}"
    with FileLock(f"{folder}.lock"):
        if not (stamp := folder / "installed").exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
            place = ["--upgrade", f"--target={folder}", f"--platform=manylinux_2_28_{architecture}"]
            subprocess.run([*pip, *place, f"executorch=={release}"], check=True)
            stamp.touch()
    return folder


def build_runner(release: str, architecture: str) -> Path:
    """The runner's executable. Wheels hold the C++ libraries that it needs from 1.5.0 on."""
    package = install_release(release, architecture) / "executorch"
    runner = package.with_name(f"runner-{hashlib.sha256(_SOURCE.read_bytes()).hexdigest()[:12]}")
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
