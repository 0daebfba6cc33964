"""A plugin that cannot work gets a clear message, and the others keep working."""

import sys

import click
import pytest
from click.testing import CliRunner
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import plugins
from lowerdeck.backend import Runner, Serializer, Target
from lowerdeck.cli import files, main
from lowerdeck.errors import PluginWarning
from lowerdeck.hookspecs import hookimpl
from lowerdeck.ir import ops
from lowerdeck.passes import Pass, Pipeline
from lowerdeck.plugin_manager import PluginManager
from lowerdeck.testing import check

WORKING_PLUGIN = """
from lowerdeck.hookspecs import hookimpl
LOWERDECK_INTERFACE = 1

@hookimpl
def register_targets():
    from lowerdeck.backend import Target
    return [Target("acme-2", __name__, "ticket", "interpreter")]
"""
BACKEND_AT = "LOWERDECK_INTERFACE = 2; LOWERDECK_BACKEND = '{}'"


@pytest.fixture
def distribute(tmp_path, monkeypatch):
    """Return a function that installs a package of one plugin module, not yet loaded."""
    monkeypatch.syspath_prepend(tmp_path)
    fresh = PluginManager()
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


edited = WORKING_PLUGIN.replace
# The source of each faulty plugin, and a pattern of the warning about it.
FAULTS = {
    "old": (edited("FACE = 1", "FACE = 0"), "version 0 of .* Upgrade the plugin"),
    "new": (edited("FACE = 1", "FACE = 99"), "version 99 .* Upgrade lowerdeck"),
    "undeclared": (edited("LOWERDECK_", ""), "set `LOWERDECK_INTERFACE = 2`"),
    "import": ("import acme_sdk", "loading it raised ModuleNotFoundError.*acme_sdk"),
    "syntax": ("def (", "loading it raised SyntaxError"),
    "exit": ("raise SystemExit('no licence')", "loading it raised SystemExit: no licence"),
    "arguments": (edited("targets()", "targets(old)"), "(?s)PluginValidationError.*old"),
    "late import": (edited("lowerdeck.backend", "acme_sdk"), "`register_targets` raised"),
    "wrong type": (edited("[Target(", "[7, Target("), "expected a Target, but got 7"),
    "wrong name": (edited('"acme-2"', "2"), "expected a str, but got 2"),
    "missing backend": (BACKEND_AT.format("acme_sdk:BACKEND"), "ModuleNotFoundError.*acme_sdk"),
    "wrong backend": (BACKEND_AT.format("math:pi"), "`register_targets` raised AttributeError"),
}


@pytest.mark.parametrize(
    ("source", "message", "requires"),
    [
        *(pytest.param(*fault, "lowerdeck", id=name) for name, fault in FAULTS.items()),
        pytest.param(WORKING_PLUGIN, "it needs lowerdeck<0.0.1", "lowerdeck<0.0.1", id="core"),
    ],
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


@pytest.mark.parametrize(
    "hook",
    ["register_lowerings", "register_operators", "register_runners", "register_serializers"],
)
@pytest.mark.parametrize("body", ["return 7", "return [7]", "return {'a': 7}", "yield 1 / 0"])
def test_a_bad_result_of_any_hook_spares_the_other_plugins(distribute, toy, hook, body):
    distribute("lowerdeck-acme", f"{WORKING_PLUGIN}\n@hookimpl\ndef {hook}(): {body}")
    load_targets()
    with pytest.warns(PluginWarning, match=f"lowerdeck-acme:plugin is not used: its hook `{hook}`"):
        check(nn.Tanh(), randn(3), target="toy")


def test_a_plugin_that_fails_halfway_leaves_the_pipeline_as_it_was(distribute, toy):
    class HalfDone:
        @hookimpl
        def edit_pipeline(self, pipeline):
            pipeline.remove("serialize")
            pipeline.insert_after("no-such-pass", Pass("mine", print))

    plugins.manager().register(HalfDone(), "half-done")
    with pytest.warns(PluginWarning, match="There is no pass `no-such-pass`"):
        check(nn.Tanh(), randn(3), target="toy")


def test_a_name_of_its_own_does_not_win_a_plugin_the_name_of_another(distribute):
    greedy = WORKING_PLUGIN.replace(
        "return [", 'return [Target("aaa", "", "ticket", "interpreter"), '
    )
    distribute("lowerdeck-aaa", greedy)
    distribute("lowerdeck-a", WORKING_PLUGIN)
    distribute("lowerdeck-acme", WORKING_PLUGIN)
    with pytest.warns(PluginWarning, match="`acme-2`, which lowerdeck-acme"):
        targets = load_targets()
    assert {name: each.summary for name, each in targets.items() if name.startswith("a")} == {
        "acme-2": "lowerdeck_acme"
    }


def test_two_plugins_may_give_their_runners_one_name(distribute, toy):
    runner = Runner("interpreter", open=print, accepts=lambda description: False)

    class Rival:
        @hookimpl
        def register_targets(self):
            return [Target("rival", "A rival.", "ticket", runner.name)]

        @hookimpl
        def register_runners(self):
            return [runner]

    plugins.manager().register(Rival(), "0-first-in-order")
    check(nn.Tanh(), randn(3), target="toy")
    assert plugins.find_runner(plugins.find_target("rival")) is runner
    assert not plugins.manager().problems


def test_a_reader_that_crashes_on_foreign_files_does_not_block_them(distribute, toy, tmp_path):
    def crash(_):
        raise KeyError("header")

    class Careless:
        @hookimpl
        def register_serializers(self):
            return [Serializer("0-careless", ".careless", list, describe=crash)]

        @hookimpl
        def register_runners(self):
            return [Runner("careless", open=print, accepts=crash)]

    plugins.manager().register(Careless(), "0-first-in-order")
    path = tmp_path / "model.ticket"
    ld.compile(nn.Tanh(), (randn(3),), "toy").save(path)
    assert files.find_runner(path, files.describe(path)).name == "interpreter"
    with pytest.raises(KeyError, match="header"):
        files.describe(path.rename(tmp_path / "model.careless"))


ACME_BACKEND = """
from lowerdeck.backend import Backend, Serializer, Target, lowering
from lowerdeck.ir import ops
from lowerdeck.passes import Pass

BACKEND = Backend(
    [Target("acme-2", "", "acme", "interpreter")],
    [Serializer("acme", ".acme", list, print)],
    [],
    [lowering(ops.exp)(print)],
    lambda pipeline: pipeline.insert_after("tidy", Pass("acme's", print)),
)
"""
WITH_A_HOOK = """
from lowerdeck.hookspecs import hookimpl

@hookimpl
def register_lowerings(target):
    from lowerdeck.backend import lowering
    from lowerdeck.ir import ops
    return [lowering(ops.sin)(print)]
"""


@pytest.fixture
def acme(distribute, toy, tmp_path, monkeypatch):
    """The target of a plugin that names a `Backend`, and has a hook of its own beside that."""
    monkeypatch.delitem(sys.modules, "acme_backend", raising=False)
    (tmp_path / "acme_backend.py").write_text(ACME_BACKEND)
    distribute("lowerdeck-acme", BACKEND_AT.format("acme_backend:BACKEND") + WITH_A_HOOK)
    plugins.manager().load_installed()
    assert "acme_backend" not in sys.modules
    return plugins.find_target("acme-2")


def test_a_backend_serves_only_the_targets_of_its_serializers(acme):
    toy = plugins.find_target("toy")
    assert plugins.lowerings(acme).by_op.keys() == {ops.exp, ops.sin}
    assert plugins.lowerings(toy).by_op.keys() & {ops.exp, ops.sin} == {ops.sin}
    assert not list(plugins.edit_pipeline(toy, Pipeline([])))
    assert not plugins.manager().problems


def test_no_plugin_can_remove_a_pass_before_the_backend_has_used_it(acme):
    class Remover:
        @hookimpl(tryfirst=True)
        def edit_pipeline(self, pipeline):
            pipeline.remove("tidy")

    plugins.manager().register(Remover(), "0-first-in-order")
    result = plugins.edit_pipeline(acme, Pipeline([Pass("tidy", print)]))
    assert [each.name for each in result] == ["acme's"]
