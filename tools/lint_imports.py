"""Checks the import contracts in `imports.toml` with import-linter.

Several distributions add to the package `lowerdeck`, and import-linter reads a package from one
folder. So it is given a copy of all sources in one tree, laid out as the wheels install them.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from importlinter.cli import lint_imports

CONTRACTS = Path(__file__).with_name("imports.toml")
PACKAGES = Path(__file__).parents[1] / "packages"


def main() -> int:
    """Print each broken contract, and return the exit status."""
    with tempfile.TemporaryDirectory() as tree:
        for sources in PACKAGES.glob("*/src"):
            shutil.copytree(sources, tree, dirs_exist_ok=True)
        sys.path.insert(0, tree)
        return lint_imports(str(CONTRACTS), no_cache=True)


if __name__ == "__main__":
    sys.exit(main())
