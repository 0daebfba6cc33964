"""The development tasks. Run one with `./dev <task> [arguments]`.

All tasks share one environment, since torch is too large to install for each. They inherit the
caller's environment variables, such as the HF_HUB_* settings that model downloads need.
"""

import hashlib
import json
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import nox

nox.options.default_venv_backend = "none"
nox.options.sessions = ["test"]

PACKAGES = sorted(path.parent for path in Path("packages").glob("*/pyproject.toml"))
REQUIREMENTS = Path("requirements-dev.txt")
ENVIRONMENT = Path(".nox/shared").resolve()
OPERATOR_PAGES = Path("docs/operators")


@nox.session
def test(session: nox.Session) -> None:
    """Everything that CI checks: lint, types, each package's tests and the integration tests."""
    lint(session)
    typecheck(session)
    _pytest(session, *(package / "tests" for package in PACKAGES), Path("tests"))


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, formatting, the direction of imports, and that generated pages are current."""
    _enter_environment(session)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", silent=True)
    stale = [
        str(page)
        for page, text in _operator_pages(session)
        if not page.exists() or page.read_text(encoding="utf-8") != text
    ]
    if stale:
        session.error(f"Out of date: {', '.join(stale)}. Run `./dev docs`.")


@nox.session
def typecheck(session: nox.Session) -> None:
    """Check the types of everything but the tests."""
    _enter_environment(session)
    sources = [package / "src" for package in PACKAGES]
    session.run("mypy", *sources, "models", "benchmarks", "examples", "noxfile.py")


@nox.session
@nox.parametrize("package", PACKAGES, ids=[package.name for package in PACKAGES])
def tests(session: nox.Session, package: Path) -> None:
    """Run one package's own tests. Arguments go to pytest."""
    _pytest(session, package / "tests")


@nox.session
def integration(session: nox.Session) -> None:
    """Test across packages: whole models, the command line, installs. Arguments go to pytest."""
    _pytest(session, Path("tests"))


@nox.session
def docs(session: nox.Session) -> None:
    """Regenerate each target's operator page from its support rules."""
    _enter_environment(session)
    OPERATOR_PAGES.mkdir(parents=True, exist_ok=True)
    for page, text in _operator_pages(session):
        page.write_text(text, encoding="utf-8")


@nox.session
def build(session: nox.Session) -> None:
    """Build each package's source archive and wheel into dist/."""
    _enter_environment(session)
    for package in PACKAGES:
        session.run("python", "-m", "build", "--no-isolation", "--outdir", "dist", package)


@nox.session
def bench(session: nox.Session) -> None:
    """Measure Lowerdeck beside its peers. See `./dev bench --help`."""
    _enter_environment(session)
    session.run("python", "-m", "benchmarks", *session.posargs)


@nox.session
def demo(session: nox.Session) -> None:
    """Run each example in turn, or the named ones."""
    _enter_environment(session)
    examples = sorted(path.stem for path in Path("examples").glob("*.py"))
    for name in session.posargs or examples:
        session.run("python", f"examples/{name}.py")


def _pytest(session: nox.Session, *folders: Path) -> None:
    _enter_environment(session)
    session.run("pytest", *folders, *session.posargs, env={"LOWERDECK_CHECK": "1"})
    if session.name == "test":
        # Leave pytest's summary as the last line, where people and CI look for it.
        logging.getLogger("nox").setLevel(logging.ERROR)


def _operator_pages(session: nox.Session) -> Iterator[tuple[Path, str]]:
    """Each installed target's page, and the text that it should have."""

    def lowerdeck(*arguments: str) -> str:
        return str(session.run("lowerdeck", *arguments, silent=True, stderr=None))

    for target in json.loads(lowerdeck("targets", "--json")):
        yield OPERATOR_PAGES / f"{target}.md", lowerdeck("ops", "--target", target)


def _enter_environment(session: nox.Session) -> None:
    """Put the shared environment on the path, installing it first if it is missing or outdated."""
    session.env["PATH"] = f"{ENVIRONMENT / 'bin'}{os.pathsep}{os.environ['PATH']}"
    manifests = [REQUIREMENTS, *(package / "pyproject.toml" for package in PACKAGES)]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in manifests)).hexdigest()
    stamp = ENVIRONMENT / "installed-from"
    if stamp.exists() and stamp.read_text() == digest:
        return
    session.run(sys.executable, "-m", "venv", ENVIRONMENT)
    install = (str(ENVIRONMENT / "bin/python"), "-m", "pip", "install", "--quiet")
    # Alone and first, so that no other package's range picks the build of torch.
    session.run(*install, "--constraint", REQUIREMENTS, "torch")
    editables = [f"--editable={_with_all_extras(package)}" for package in PACKAGES]
    session.run(*install, "--requirement", REQUIREMENTS, *editables)
    stamp.write_text(digest)


def _with_all_extras(package: Path) -> str:
    project = nox.project.load_toml(package / "pyproject.toml")["project"]
    extras = ",".join(project.get("optional-dependencies", ()))
    return f"{package}[{extras}]" if extras else str(package)
