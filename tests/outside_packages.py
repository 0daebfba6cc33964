"""Installs plugin packages with pip and runs their own tests, as their authors would."""

import os
import subprocess
import sys


def install_and_test(packages, folder):
    """Install the packages under `folder`, assert that their tests pass, and return the output."""
    site = folder / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", site, *packages], check=True)

    options = ["--import-mode=importlib", "-c", os.devnull, "--tb=short"]
    options += ["-p", "no:cacheprovider", "-p", "no:logging"]
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *(each / "tests" for each in packages)],
        env=os.environ | {"PYTHONPATH": path},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    assert "PluginWarning" not in result.stdout
    return result.stdout
