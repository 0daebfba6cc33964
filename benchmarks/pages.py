"""Writes measured figures into the docs, each between a pair of markers.

A block starts with the line `<!-- figures: NAME -->` and ends with `<!-- end -->`.
"""

import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.saved_run import SavedRun
from benchmarks.suite import Table

BENCHMARKS_PAGE, README = Path("docs/benchmarks.md"), Path("README.md")
_NOT_MEASURED = "Not measured in this run."
_LINE_WIDTH = 100


def write_figures(root: Path, run: SavedRun, suites: Sequence[str]) -> None:
    """Rewrite every block from one run. A suite that the run lacks keeps no older figures."""
    results = {name: each for name in suites if (each := run.load(name))}
    facts = {"Date": " to ".join(run.dates()), **run.machine}
    blocks = dict.fromkeys(suites, _NOT_MEASURED)
    blocks["run"] = str(Table("This run", [{"Item": k, "Value": v} for k, v in facts.items()]))
    blocks |= {name: "\n\n".join(map(str, each.tables)) for name, each in results.items()}
    replace_blocks(root / BENCHMARKS_PAGE, blocks)

    bullets = [
        textwrap.fill(each.headline, _LINE_WIDTH, initial_indent="- ", subsequent_indent="  ")
        for each in results.values()
        if each.headline
    ]
    where = f"Latencies are on one core of this processor: {run.machine['Processor']}."
    headlines = "\n".join([*bullets, "", where]) if bullets else _NOT_MEASURED
    replace_blocks(root / README, {"headlines": headlines})


def replace_blocks(page: Path, blocks: Mapping[str, str]) -> None:
    """Replace the text of each named block, and leave the rest of the page as it is."""
    text = page.read_text(encoding="utf-8")
    for name, content in blocks.items():
        start = f"<!-- figures: {name} -->\n"
        found = re.search(rf"{re.escape(start)}((?:(?!<!--).)*)<!-- end -->", text, re.DOTALL)
        if not found:
            raise ValueError(f"{page} has no block from {start.strip()} to <!-- end -->.")
        text = f"{text[: found.start(1)]}\n{content}\n\n{text[found.end(1) :]}"
    page.write_text(text, encoding="utf-8")
