"""The models that suites load by name: the zoo's, and those of torchvision and timm.

No cost model was fitted to the latter, so they show whether Lowerdeck is fast beyond its own zoo.
"""

import functools
import importlib
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock
from torch import nn

from models import zoo
from models.inputs import ModelAndInputs, floats

RELEASES = {"torchvision": "0.28.0", "timm": "1.0.32"}
_FOLDER = Path(__file__).parents[1] / ".nox" / "-".join(map("-".join, RELEASES.items()))
"""The libraries stay out of the environment, where `transformers` would import them too."""

PUBLISHED = {
    "squeezenet1_1": "torchvision",
    "shufflenet_v2_x1_0": "torchvision",
    "regnet_y_400mf": "torchvision",
    "efficientnet_b0": "torchvision",
    "mobilenetv4_conv_small": "timm",
    "convnext_atto": "timm",
    "mobilevit_xxs": "timm",
    "resnet50": "torchvision",
}
"""Image classifiers, each with the library that defines it."""


def load(name: str) -> ModelAndInputs:
    """Build a model of the zoo or of `PUBLISHED`, with seeded random weights."""
    if name in zoo.ZOO:
        return zoo.load(name)
    library = _imported(PUBLISHED[name])
    create = library.create_model if PUBLISHED[name] == "timm" else library.models.get_model
    return zoo.build(lambda: (_as_if_trained(create(name)), floats((1, 3, 224, 224))))


def _as_if_trained(model: nn.Module) -> nn.Module:
    """Randomize the parameters that start as one constant, which a compiler could remove."""
    for parameter in model.requires_grad_(False).parameters():
        if parameter.min() == parameter.max():
            parameter.add_(torch.empty_like(parameter).uniform_(0.0, 0.2))
    return model


def _imported(library: str) -> ModuleType:
    _import_torchvision()
    return importlib.import_module(library)


@functools.cache
def _import_torchvision() -> None:
    """Install both libraries on first use, and import torchvision, on which timm depends."""
    _FOLDER.parent.mkdir(exist_ok=True)
    with FileLock(f"{_FOLDER}.lock"):
        if not all((_FOLDER / name).exists() for name in RELEASES):
            pins = [f"{name}=={release}" for name, release in RELEASES.items()]
            install = ["install", "--quiet", "--no-deps", "--upgrade", f"--target={_FOLDER}"]
            subprocess.run(
                [sys.executable, "-m", "pip", *install, *pins], stdout=sys.stderr, check=True
            )
    sys.path.append(str(_FOLDER))
    if not torch.version.cuda:
        # PyPI's native operators load only beside a CUDA build of torch. No classifier calls them,
        # but the import fails unless these two are declared.
        for operator in ("nms", "qnms"):
            torch.library.define(
                f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor"
            )
    importlib.import_module("torchvision")
