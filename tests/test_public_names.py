"""Every public name is documented, and nothing else may be imported by a plugin."""

import ast
import importlib
import inspect
import re
import tomllib

import pytest

from tools.lint_imports import CONTRACTS
from tools.public_names import PUBLIC_MODULES, definitions


@pytest.fixture(scope="module")
def reference_sections(pytestconfig):
    """Return the text of docs/api.md about each module, by the module's name."""
    page = (pytestconfig.rootpath / "docs/api.md").read_text(encoding="utf-8")
    parts = re.split(r"(?m)^## `(.*)`$", page)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_each_public_name_has_a_docstring_and_is_in_the_reference(module, reference_sections):
    exported = definitions(module)
    assert exported
    assert [each.name for each in exported if not each.docstring] == []
    listed = re.findall(r"(?m)^- `(?:class )?(\w+)", reference_sections[module])
    assert sorted(listed) == sorted(each.name for each in exported)


def test_the_import_contract_allows_only_what_is_in_the_reference():
    allow_list = tomllib.loads(CONTRACTS.read_text())["tool"]["importlinter"]["contracts"][0]
    for allowed in allow_list["allowed_imports"]:
        imported = allowed.partition(" -> ")[2]
        module, _, name = imported.rpartition(".")
        assert imported in PUBLIC_MODULES or name in importlib.import_module(module).__all__


def names_taken_from_public_modules(path):
    """Yield each `(module, name)` that a source file imports, or reads from an imported module."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    modules = {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if f"{node.module}.{alias.name}" in PUBLIC_MODULES:
                    modules[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                elif node.module in PUBLIC_MODULES:
                    yield node.module, alias.name
    for node in nodes:
        if isinstance(node, ast.Attribute) and (module := modules.get(ast.unparse(node.value))):
            yield module, node.attr


def test_other_packages_and_the_examples_use_only_public_names(pytestconfig):
    """The import contract sees modules only, so it would miss a private name of a public module."""
    root = pytestconfig.rootpath
    public = {(module, each.name) for module in PUBLIC_MODULES for each in definitions(module)}
    private = [
        f"{path.relative_to(root)} uses {module}.{name}"
        for sources in (*root.glob("packages/*/src"), *root.glob("examples/*/src"))
        for path in sources.rglob("*.py")
        for module, name in names_taken_from_public_modules(path)
        if (module, name) not in public and not is_defined_under(sources, module)
    ]
    assert private == []


def is_defined_under(sources, module):
    return inspect.getfile(importlib.import_module(module)).startswith(str(sources))
