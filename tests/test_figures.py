"""`./dev figures` on copies of the real pages, with suites that return at once."""

import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from benchmarks import figures, int8_tasks, machine
from benchmarks.catalog import SUITES, Suite
from benchmarks.pages import BENCHMARKS_PAGE, README, replace_blocks
from benchmarks.suite import Results, Table, at_least


class Project:
    """A fake of every suite, whose figures hold the number of the command that measured them."""

    def __init__(self):
        self.commands, self.measured, self.faults = 0, [], {}
        self.machine = {"Processor": "Acme 1"}

    def suite(self, name):
        def measure(settings):
            if name in self.faults:
                raise self.faults[name]
            self.measured.append(name)
            figure = f"{name}@{self.commands}"
            return Results([Table("A", [{"B": figure}])], [at_least("C", 1, 2)], f"Is {figure}.")

        return Suite(measure)

    def figures(self, *arguments, status=0):
        self.commands, self.measured = self.commands + 1, []
        result = CliRunner().invoke(figures.main, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    def shown(self):
        """Return the command number of each suite's figure, on which both pages must agree."""
        page, readme = (
            dict(re.findall(r"([\w-]+)@(\d+)", path.read_text()))
            for path in (BENCHMARKS_PAGE, README)
        )
        assert page == readme
        return {name: int(command) for name, command in page.items()}


@pytest.fixture
def project(tmp_path, monkeypatch, pytestconfig):
    (tmp_path / "docs").mkdir()
    for page in (BENCHMARKS_PAGE, README):
        shutil.copy(pytestconfig.rootpath / page, tmp_path / page)
    monkeypatch.chdir(tmp_path)
    project = Project()
    monkeypatch.setattr(figures, "SUITES", {name: project.suite(name) for name in SUITES})
    monkeypatch.setattr(machine, "description", lambda: project.machine)
    return project


def prose(page):
    return re.sub(r"(?s)<!-- figures: .*?<!-- end -->", "", page.read_text())


def test_a_run_fills_every_block_and_keeps_the_prose(project):
    before = prose(BENCHMARKS_PAGE), prose(README)
    project.figures()
    page = BENCHMARKS_PAGE.read_text()
    assert project.shown() == dict.fromkeys(SUITES, 1)
    assert set(re.findall(r"<!-- figures: (\S+) -->", page)) == {"run", *SUITES}
    assert "Acme 1" in page
    assert "missed" not in page
    assert (prose(BENCHMARKS_PAGE), prose(README)) == before


def test_a_failing_suite_loses_no_other_and_is_the_only_one_measured_again(project):
    project.faults = {"ethosu": RuntimeError("The peer crashed.")}
    assert "These suites failed: ethosu." in project.figures(status=1)
    assert project.shown().keys() == SUITES.keys() - {"ethosu"}
    project.faults = {}
    project.figures()
    assert project.shown() == dict.fromkeys(SUITES, 1) | {"ethosu": 2}


@pytest.mark.parametrize(("arguments", "command"), [((), 1), (("--restart",), 2)])
def test_an_interrupted_run_resumes_unless_it_is_restarted(project, arguments, command):
    first, second, *_ = SUITES
    project.faults = {second: KeyboardInterrupt()}
    project.figures(status=1)
    assert project.shown() == {first: 1}
    project.faults = {}
    project.figures(*arguments)
    assert project.shown() == dict.fromkeys(SUITES, 2) | {first: command}


def test_named_suites_join_the_last_run_and_no_names_start_a_new_one(project):
    project.figures()
    project.figures("tosa")
    assert project.shown() == dict.fromkeys(SUITES, 1) | {"tosa": 2}
    project.figures()
    assert project.shown() == dict.fromkeys(SUITES, 3)


def test_figures_from_another_machine_are_dropped(project):
    project.figures()
    project.machine = {"Processor": "Acme 2"}
    project.figures("tosa")
    assert project.shown() == {"tosa": 2}
    assert "Acme 1" not in BENCHMARKS_PAGE.read_text()


def test_a_block_without_its_end_marker_is_an_error(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- figures: a -->\nProse.\n<!-- figures: b -->\n<!-- end -->\n")
    with pytest.raises(ValueError, match="no block from <!-- figures: a -->"):
        replace_blocks(page, {"a": "1"})
    assert "Prose." in page.read_text()


def stages(last_step):
    yield {"error": 0.5}
    last_step()


def test_a_peer_that_fails_keeps_its_earlier_figures(tmp_path):
    failing = stages(lambda: int8_tasks.timed_peer(lambda: 1 / 0))
    outcome = int8_tasks.measure_peer(tmp_path / "peer.json", failing)
    assert outcome == int8_tasks.PeerOutcome({"error": 0.5}, "fails with ZeroDivisionError")


def test_a_peer_is_stopped_at_its_time_limit(tmp_path, monkeypatch):
    def spin():
        while True:
            Path.cwd()

    monkeypatch.setattr(int8_tasks, "_PEER_CPU_SECONDS", 0.05)
    outcome = int8_tasks.measure_peer(tmp_path / "peer.json", stages(spin))
    assert outcome == int8_tasks.PeerOutcome({"error": 0.5}, "stopped after 0.05 s")


def test_a_fault_of_the_benchmark_is_not_blamed_on_the_peer(tmp_path):
    with pytest.raises(ZeroDivisionError):
        int8_tasks.measure_peer(tmp_path / "peer.json", stages(lambda: 1 / 0))
    assert not (tmp_path / "peer.json").exists()
