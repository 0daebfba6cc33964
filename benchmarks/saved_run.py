"""The results of one run of `./dev figures`, saved suite by suite so that it can resume."""

import datetime
import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from benchmarks.suite import Results, Table


class SavedRun:
    """A folder of results from one machine. Opening it on another machine empties it."""

    def __init__(self, folder: Path, machine: Mapping[str, str]) -> None:
        self.machine = machine
        self.peer_folder = folder / "peers"
        self._folder, self._results = folder, folder / "results"
        self._machine_file = folder / "machine.json"
        if not self._machine_file.exists() or json.loads(self._machine_file.read_text()) != machine:
            self.restart()

    def restart(self) -> None:
        """Delete every saved result, and the peers' files and compile times."""
        if self._folder.exists():
            shutil.rmtree(self._folder)
        self.peer_folder.mkdir(parents=True)
        self._results.mkdir()
        self._machine_file.write_text(json.dumps(self.machine))

    def save(self, suite: str, results: Results) -> None:
        record = {
            "date": datetime.date.today().isoformat(),
            "tables": [asdict(table) for table in results.tables],
            "headline": results.headline,
        }
        # An interruption must not leave half a file under the final name.
        partial = self._results / f"{suite}.partial"
        partial.write_text(json.dumps(record, indent=1))
        partial.replace(partial.with_suffix(".json"))

    def load(self, suite: str) -> Results | None:
        path = self._results / f"{suite}.json"
        if not path.exists():
            return None
        record = json.loads(path.read_text())
        return Results([Table(**table) for table in record["tables"]], headline=record["headline"])

    def dates(self) -> list[str]:
        """Return the first and the last day on which a suite was measured, or the only day."""
        days = sorted(json.loads(x.read_text())["date"] for x in self._results.glob("*.json"))
        return sorted({*days[:1], *days[-1:]})
