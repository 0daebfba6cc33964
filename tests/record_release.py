"""Records what a release promises: its documented names, its example plugins and its files.

Run `python -m tests.record_release` once for each release. test_releases.py then holds every later
commit to the record.
"""

import json
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import click
import numpy as np
import torch
from torch import nn

import lowerdeck as ld
from lowerdeck import cli
from tools.public_names import PUBLIC_MODULES, definitions

RELEASES = Path(__file__).with_name("releases")
EXAMPLES = Path(__file__).parents[1] / "examples"


def interface():
    """Return each name of the API reference and each command, with its parts.

    The parts of a function are its parameters, those of a class its members, and
    those of a command its flags.
    """
    found = {}
    for module in PUBLIC_MODULES:
        exported = definitions(module)
        found[module] = [each.name for each in exported]
        for each in exported:
            members = [member.name for member in each.members if member.name != "__init__"]
            found[f"{module}.{each.name}"] = [*each.parameters, *members]
    context = click.Context(cli.main)
    for name in cli.main.list_commands(context):
        parameters = cli.main.get_command(context, name).params
        found[f"lowerdeck {name}"] = [flag for each in parameters for flag in each.opts]
    return found


def store_plugins(folder):
    """Copy the example plugins, with their tests."""
    for manifest in EXAMPLES.glob("*/pyproject.toml"):
        caches = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(manifest.parent, folder / manifest.parent.name, ignore=caches)


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(2, 4, 3), nn.Linear(16, 3)
        self.register_buffer("total", torch.ones(1, 3))

    def forward(self, image):
        self.total.mul_(0.5).add_(self.head(self.conv(image).relu().flatten(1)))
        return self.total.tanh()


def store_files(folder):
    """Save a file of each format, the inputs of three calls, and each file's outputs for them."""
    torch.manual_seed(0)
    model, images = Accumulator().eval().requires_grad_(False), torch.randn(3, 1, 2, 4, 4)
    int8 = ld.Quantize("int8", [(image,) for image in images])
    for name, target, settings in [
        ("float.pte", "xnnpack", {}),
        ("float-apart.pte", "xnnpack", {"options": {"separate_weights": True}}),
        ("int8.pte", "xnnpack", {"quantize": int8}),
        ("float.tosa", "tosa", {}),
        ("int8.tosa", "tosa", {"quantize": int8}),
        ("int8.hifi", "hifi4", {"quantize": int8}),
        ("int8-u55.pte", "ethos-u55-128", {"quantize": int8}),
        ("int8-u55.tflite", "ethos-u55-128", {"quantize": int8, "options": {"format": "tflite"}}),
        ("int8-u55.ethosu", "ethos-u55-128", {"quantize": int8, "options": {"format": "c"}}),
        ("int8-u85.pte", "ethos-u85-256", {"quantize": int8}),
        ("float.tflite", "litert", {}),
        ("int8-micro.tflite", "tflite-micro", {"quantize": int8}),
    ]:
        program = ld.compile(model, (images[0],), target, **settings)
        assert program.verify().ok
        program.save(folder / name)
        np.save(folder / f"{name}.npy", torch.stack([program.run(image) for image in images]))
    np.save(folder / "inputs.npy", images)


if __name__ == "__main__":
    stem = RELEASES / version("lowerdeck")
    if Path(f"{stem}.json").exists():
        raise SystemExit(f"{stem.name} is recorded already. Raise the version first.")
    for archive, store in ((f"{stem}", store_files), (f"{stem}-plugins", store_plugins)):
        with tempfile.TemporaryDirectory() as scratch:
            store(Path(scratch))
            shutil.make_archive(archive, "zip", scratch)
    lines = (f"{json.dumps(name)}: {json.dumps(parts)}" for name, parts in interface().items())
    Path(f"{stem}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
