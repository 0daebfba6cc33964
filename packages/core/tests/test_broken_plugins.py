"""A plugin that cannot work gets a clear message, and the others keep working."""

import sys

import click
import pytest
from click.testing import CliRunner
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import plugins
from lowerdeck.cli import main
from lowerdeck.errors import PluginWarning
from lowerdeck.hookspecs import hookimpl
from lowerdeck.testing import check

WORKING_PLUGIN = """
from lowerdeck.hookspecs import hookimpl
LOWERDECK_INTERFACE = 1

@hookimpl
def register_targets():
    from lowerdeck.backend import Target
    return [Target("acme-2", __name__, "ticket", "interpreter")]
"""


@pytest.fixture
def distribute(tmp_path, monkeypatch):
    """Return a function that installs a package of one plugin module, not yet loaded."""
    monkeypatch.syspath_prepend(tmp_path)
    fresh = plugins.PluginManager()
    monkeypatch.setattr(plugins, "manager", lambda: fresh)

    def distribute(name, source, requires="lowerdeck"):
        module = name.replace("-", "_")
        monkeypatch.delitem(sys.modules, module, raising=False)
        (tmp_path / f"{module}.py").write_text(source)
        info = tmp_path / f"{module}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\nRequires-Dist: {requires}\n")
        (info / "entry_points.txt").write_text(f"[lowerdeck]\nplugin = {module}\n")

    return distribute


def load_targets():
    plugins.manager().load_installed()
    return plugins.targets()


@pytest.mark.parametrize(
    ("source", "requires", "message"),
    [
        (
            WORKING_PLUGIN.replace("FACE = 1", "FACE = 0"),
            "lowerdeck",
            "version 0 of .* Upgrade the plugin",
        ),
        (
            WORKING_PLUGIN.replace("FACE = 1", "FACE = 99"),
            "lowerdeck",
            "version 99 .* Upgrade lowerdeck",
        ),
        (WORKING_PLUGIN.replace("LOWERDECK_", ""), "lowerdeck", "set `LOWERDECK_INTERFACE = 2`"),
        (WORKING_PLUGIN, "lowerdeck<0.0.1", "it needs lowerdeck<0.0.1"),
        ("import acme_sdk", "lowerdeck", "loading it raised ModuleNotFoundError.*acme_sdk"),
        ("def (", "lowerdeck", "loading it raised SyntaxError"),
        (
            WORKING_PLUGIN.replace("targets()", "targets(old)"),
            "lowerdeck",
            "(?s)PluginValidationError.*old",
        ),
        (
            WORKING_PLUGIN.replace("lowerdeck.backend", "acme_sdk"),
            "lowerdeck",
            "`register_targets` raised",
        ),
    ],
    ids=["old", "new", "undeclared", "core", "import", "syntax", "arguments", "late import"],
)
def test_an_unusable_plugin_is_set_aside(distribute, toy, source, requires, message):
    distribute("lowerdeck-acme", source, requires)
    with pytest.warns(PluginWarning, match=message):
        assert "acme-2" not in load_targets()
    check(nn.Tanh(), randn(3), target="toy")
    with pytest.raises(ld.LowerdeckError, match="The plugin lowerdeck-acme:plugin is not used"):
        ld.compile(nn.Tanh(), (randn(3),), "acme-2")


def test_a_name_stays_with_the_package_that_is_named_after_it(distribute):
    distribute("an-impostor", WORKING_PLUGIN)
    distribute("lowerdeck-acme", WORKING_PLUGIN)
    with pytest.warns(PluginWarning, match="an-impostor.* `acme-2`, which lowerdeck-acme"):
        assert load_targets()["acme-2"].summary == "lowerdeck_acme"


def test_the_command_line_warns_of_a_broken_plugin_and_continues(distribute, toy):
    class Usurper:
        @hookimpl
        def register_commands(self):
            return [click.Command("compile")]

    plugins.manager().register(Usurper(), "usurper")
    result = CliRunner().invoke(main, ["--help"])
    assert result.exit_code == 0
    assert result.stderr.startswith(
        "Warning: The plugin usurper is not used: it claims the command"
    )


def test_a_target_is_not_used_without_its_own_passes(distribute, toy):
    distribute(
        "lowerdeck-acme", f"{WORKING_PLUGIN}\n@hookimpl\ndef edit_pipeline(): import acme_sdk"
    )
    load_targets()
    with pytest.warns(PluginWarning), pytest.raises(ld.LowerdeckError, match="acme_sdk"):
        ld.compile(nn.Identity(), (randn(3),), "acme-2")
