"""Records what a release promises, for test_releases.py. Run it once for each release."""

import importlib
import inspect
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

RELEASES = Path(__file__).with_name("releases")
PUBLIC_MODULES = [
    "lowerdeck",
    "lowerdeck.backend",
    "lowerdeck.frontend",
    "lowerdeck.hookspecs",
    "lowerdeck.ir",
    "lowerdeck.passes",
    "lowerdeck.passes.integer",
    "lowerdeck.pte",
    "lowerdeck.testing",
    "lowerdeck_tosa.api",
    "lowerdeck_xnnpack.api",
]


def interface():
    """Each public name and command, with its parameters, members or flags."""
    found = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            found[f"{module.__name__}.{name}"] = _parts(getattr(module, name))
    context = click.Context(cli.main)
    for name in cli.main.list_commands(context):
        parameters = cli.main.get_command(context, name).params
        found[f"lowerdeck {name}"] = [flag for each in parameters for flag in each.opts]
    return found


def _parts(thing):
    if inspect.isfunction(thing):
        return list(inspect.signature(thing).parameters)
    if inspect.ismodule(thing):
        names = [name for name, each in vars(thing).items() if _is_ours(each)]
    elif inspect.isclass(thing):
        names = [*inspect.get_annotations(thing), *vars(thing)]
    else:
        return []
    return [name for name in dict.fromkeys(names) if not name.startswith("_")]


def _is_ours(member):
    """Leaves out what a module merely imports from other packages."""
    return getattr(member, "__module__", "").startswith("lowerdeck")


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(2, 4, 3), nn.Linear(16, 3)
        self.register_buffer("total", torch.ones(1, 3))

    def forward(self, image):
        self.total.mul_(0.5).add_(self.head(self.conv(image).relu().flatten(1)))
        return self.total.tanh()


def store_files(folder):
    """A file of each format, three calls' inputs, and what each file answers."""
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
        ("int8-u85.pte", "ethos-u85-256", {"quantize": int8}),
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
    with tempfile.TemporaryDirectory() as scratch:
        store_files(Path(scratch))
        shutil.make_archive(stem, "zip", scratch)
    lines = (f"{json.dumps(name)}: {json.dumps(parts)}" for name, parts in interface().items())
    Path(f"{stem}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
