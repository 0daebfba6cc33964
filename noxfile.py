"""The development tasks. Run one with `./dev <task> [arguments]`.

All tasks share one environment, since torch is too large to install for each. They inherit the
caller's environment variables, such as the HF_HUB_* settings that model downloads need.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["test"]

PACKAGES = sorted(path.parent for path in Path("packages").glob("*/pyproject.toml"))
REQUIREMENTS = Path("requirements-dev.txt")
ENVIRONMENT = Path(".nox/shared")
NEWEST_TORCH = "2.16.0"
EXAMPLES = Path("examples")
API_REFERENCE = Path("docs/api.md")
OPERATOR_PAGES = Path("docs/operators")
IN_PARALLEL = ("--numprocesses=logical", "--maxprocesses=4", "--dist=loadfile")
TEST_FOLDERS = [*sorted(Path("packages").glob("*/tests")), Path("tests")]
# The programs that tests call, and Debian's packages for each.
SYSTEM_PROGRAMS = {
    "cc": ["gcc", "libc6-dev"],
    "cmake": ["cmake"],
    "make": ["make"],
    "x86_64-linux-gnu-g++": ["g++"],
    "aarch64-linux-gnu-g++": ["g++-aarch64-linux-gnu"],
    "qemu-aarch64": ["qemu-user"],
    "arm-none-eabi-gcc": ["gcc-arm-none-eabi", "libnewlib-arm-none-eabi"],
    "qemu-system-arm": ["qemu-system-arm"],
    "xtensa-lx106-elf-gcc": ["gcc-xtensa-lx106", "picolibc-xtensa-lx106-elf"],
}


@nox.session
def test(session: nox.Session) -> None:
    """Run all that CI checks: lint, types, each package's tests and the integration tests."""
    lint(session)
    typecheck(session)
    _pytest(session, *TEST_FOLDERS, *IN_PARALLEL)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting, the direction of imports, and that generated pages are current."""
    _run(session, "ruff", "check")
    _run(session, "ruff", "format", "--check")
    _run(session, "python", "-m", "tools.lint_imports", silent=True)
    stale = [
        str(page)
        for page, text in _generated_pages(session)
        if not page.exists() or page.read_text(encoding="utf-8") != text
    ]
    if stale:
        session.error(f"Out of date: {', '.join(stale)}. Run `./dev docs`.")


@nox.session
def typecheck(session: nox.Session) -> None:
    """Check the types of everything but the tests."""
    sources = [*(package / "src" for package in PACKAGES), *EXAMPLES.glob("*/src")]
    _run(
        session,
        "mypy",
        *sources,
        *EXAMPLES.glob("*.py"),
        "models",
        "phone",
        "benchmarks",
        "suites",
        "tools",
        "noxfile.py",
    )


@nox.session
@nox.parametrize("package", PACKAGES, ids=[package.name for package in PACKAGES])
def tests(session: nox.Session, package: Path) -> None:
    """Run one package's own tests. Arguments go to pytest."""
    _pytest(session, package / "tests", *IN_PARALLEL)


@nox.session
def integration(session: nox.Session) -> None:
    """Test across packages: whole models, the command line, installs. Arguments go to pytest."""
    _pytest(session, Path("tests"))


@nox.session
def installs(session: nox.Session) -> None:
    """Build every wheel, and install and use each backend alone: from wheels, and from git."""
    _pytest(session, "tests/test_installs.py", "-m", "long or not long")


@nox.session
def long(session: nox.Session) -> None:
    """Run the slow tests, then `newest-torch`. Needs 12 GB of memory and 25 GB of disk."""
    _pytest(session, *TEST_FOLDERS, "-m", "long")
    session.notify("newest-torch", posargs=[])


@nox.session(name="newest-torch")
def newest_torch(session: nox.Session) -> None:
    """Run the quick tests beside the newest torch that core admits. Arguments go to pytest."""
    _pytest(session, *TEST_FOLDERS, *IN_PARALLEL, torch=NEWEST_TORCH)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Check random graphs on every target. See `./dev fuzz --help`."""
    _run(session, "python", "-m", "suites.random_graphs", *session.posargs)


@nox.session
def docs(session: nox.Session) -> None:
    """Regenerate the API reference from the docstrings, and the operator pages from the rules."""
    OPERATOR_PAGES.mkdir(parents=True, exist_ok=True)
    for page, text in _generated_pages(session):
        page.write_text(text, encoding="utf-8")


@nox.session
def build(session: nox.Session) -> None:
    """Build each package's source archive and wheel into dist/."""
    for package in PACKAGES:
        _run(session, "python", "-m", "build", "--no-isolation", "--outdir", "dist", package)


@nox.session
def bench(session: nox.Session) -> None:
    """Measure Lowerdeck beside its peers, against its targets. See `./dev bench --help`."""
    _run(session, "python", "-m", "benchmarks", *session.posargs)


@nox.session
def figures(session: nox.Session) -> None:
    """Measure and rewrite the figures in the docs and the README. See `./dev figures --help`."""
    _run(session, "python", "-m", "benchmarks.figures", *session.posargs)


@nox.session
def opinfo(session: nox.Session) -> None:
    """Run PyTorch's OpInfo samples on every target. See `./dev opinfo --help`."""
    _run(session, "python", "-m", "suites", "opinfo", *session.posargs)


@nox.session(name="executorch-operators")
def executorch_operators(session: nox.Session) -> None:
    """Run ExecuTorch's own operator suite on XNNPACK."""
    _run(session, "python", "-m", "suites", "executorch-operators", *session.posargs)


@nox.session
def architectures(session: nox.Session) -> None:
    """Run small `transformers` architectures on XNNPACK and TOSA."""
    _run(session, "python", "-m", "suites", "architectures", *session.posargs)


@nox.session
def demo(session: nox.Session) -> None:
    """Run the two quick examples, or the named ones: `./dev demo language_model`."""
    for name in session.posargs or ("sentence_similarity", "digits"):
        _run(session, "python", f"examples/{name}.py")


def _pytest(session: nox.Session, *arguments: str | Path, torch: str | None = None) -> None:
    _install_system_programs(session)
    # Test models are small, and torch's threads would only fight the other test processes.
    environment = {"LOWERDECK_CHECK": "1", "OMP_NUM_THREADS": "1"}
    _run(session, "pytest", *arguments, *session.posargs, env=environment, torch=torch)
    if session.name == "test":
        # Leave pytest's summary as the last line, where people and CI look for it.
        logging.getLogger("nox").setLevel(logging.ERROR)


def _generated_pages(session: nox.Session) -> Iterator[tuple[Path, str]]:
    """Yield the API reference and each operator page, with the text that it should have."""
    reference = _run(session, "python", "-m", "tools.api_reference", silent=True, stderr=None)
    yield API_REFERENCE, str(reference)

    def lowerdeck(*arguments: str) -> str:
        return str(_run(session, "lowerdeck", *arguments, silent=True, stderr=None))

    for family, targets in json.loads(lowerdeck("targets", "--families", "--json")).items():
        yield OPERATOR_PAGES / f"{family}.md", lowerdeck("ops", "--target", targets[0])


def _run(
    session: nox.Session,
    program: str,
    *arguments: str | Path,
    torch: str | None = None,
    **options: Any,
) -> Any:
    """Run a program of the shared environment, or of a second one with this version of torch."""
    environment = ENVIRONMENT.with_name(f"torch-{torch}") if torch else ENVIRONMENT
    _install_if_outdated(session, environment, torch)
    # The install leaves modules uncompiled, so each new process would compile all of torch again.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    return session.run(environment / "bin" / program, *arguments, **options)


def _install_if_outdated(session: nox.Session, environment: Path, torch: str | None) -> None:
    manifests = [REQUIREMENTS, *(package / "pyproject.toml" for package in PACKAGES)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in manifests)).hexdigest()
    stamp = environment / "installed-from"
    if stamp.exists() and stamp.read_text() == digest:
        return
    session.log("Installing the development environment. This takes a few minutes, once.")
    session.run(sys.executable, "-m", "venv", environment)
    pins, requirements = REQUIREMENTS.read_text(), environment / REQUIREMENTS.name
    requirements.write_text(re.sub(r"(?m)^torch==.*", f"torch=={torch}", pins) if torch else pins)
    # Compiling every module of torch and transformers ahead takes longer than installing them.
    install = (str(environment / "bin/python"), "-m", "pip", "install", "--no-compile")
    # Alone and first, so that no other package's range picks the build of torch.
    session.run(*install, "--constraint", requirements, "torch", silent=True)
    # The requirements pin what the packages' extras name.
    editables = [f"--editable={package}" for package in PACKAGES]
    session.run(*install, "--requirement", requirements, *editables, silent=True)
    stamp.write_text(digest)


def _install_system_programs(session: nox.Session) -> None:
    """Install the compilers and emulators that are missing, with Debian's or Ubuntu's apt."""
    missing = [
        package
        for program, packages in SYSTEM_PROGRAMS.items()
        if not shutil.which(program)
        for package in packages
    ]
    if not missing:
        return
    if not shutil.which("apt-get"):
        session.error(f"The tests need what these Debian packages hold: {', '.join(missing)}.")
    session.log(f"Installing {', '.join(missing)}, which the tests need.")
    as_root = ["sudo"] if os.geteuid() else []
    apt = [*as_root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "--quiet", "--yes"]
    session.run(*apt, "update", silent=True)
    session.run(*apt, "install", "--no-install-recommends", *missing, silent=True)
