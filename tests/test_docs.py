"""The documentation's links, and the README's instructions."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
PAGES = sorted(
    page
    for pattern in ("*.md", "docs/**/*.md", "packages/*/README.md", "examples/*/README.md")
    for page in ROOT.glob(pattern)
)


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def links(page):
    """Return the address of each link and image that points into the repository."""
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    found = re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r'<img src="([^"]+)"', text)
    return [link for link in found if "://" not in link]


def anchors(page):
    """Return the anchor that GitHub gives each heading."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    destination = page.parent / path if path else page
    return destination.exists() and (not anchor or anchor in anchors(destination))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(README)}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


def test_each_install_line_names_every_package_of_ours_that_it_needs():
    """If a line left out one of our packages, pip would look for it in a public index."""
    covered = set()
    for line in re.findall(r"(?m)^pip install (.*\./.*)", README.read_text(encoding="utf-8")):
        words = shlex.split(line, comments=True)
        folders = [ROOT / "packages" / word.partition("[")[0] for word in words]
        projects = [tomllib.loads((x / "pyproject.toml").read_text())["project"] for x in folders]
        needed = {Requirement(each).name for x in projects for each in x["dependencies"]}
        ours = {name for name in needed if name.startswith("lowerdeck")}
        assert ours <= {project["name"] for project in projects}, line
        covered.update(folders)
    assert covered == {path.parent for path in ROOT.glob("packages/*/pyproject.toml")}


def test_the_readmes_python_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"(?s)```python\n(.*?)```", README.read_text(encoding="utf-8")):
        exec(block, names)
        assert names["program"].verify().ok
    assert (tmp_path / "model.pte").exists()
