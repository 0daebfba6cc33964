"""Trains a small CNN on scikit-learn's digits, and compiles it in int8 for each installed target.

The accuracies are those of the emitted files, on images that neither training nor calibration saw.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from humanize import naturalsize
from sklearn.datasets import load_digits
from tabulate import tabulate
from torch import Tensor, nn

import lowerdeck as ld
from lowerdeck import plugins

EPOCHS, BATCH_SIZE, CALIBRATION_IMAGES = 15, 64, 100


@dataclass(frozen=True)
class Digits:
    images: Tensor
    labels: Tensor


def load_data() -> tuple[Digits, Digits]:
    """Return two thirds of the images to train on, and the rest to test on."""
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images).float().reshape(-1, 1, 8, 8) / 16, torch.tensor(labels)
    is_test = torch.arange(len(labels)) % 3 == 0
    return Digits(images[~is_test], labels[~is_test]), Digits(images[is_test], labels[is_test])


def train(data: Digits) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 2 * 2, 10)),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(data.labels)).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(data.images[batch]), data.labels[batch]).backward()
            optimizer.step()
    return model.eval().requires_grad_(False)


def compile_int8(model: nn.Module, data: Digits, target: str) -> ld.Program:
    batches = [(image,) for image in data.images[:CALIBRATION_IMAGES].split(1)]
    return ld.compile(model, batches[0], target, quantize=ld.Quantize("int8", calibration=batches))


@torch.no_grad()
def scores_of(classify: Callable[[Tensor], Tensor], data: Digits) -> Tensor:
    return torch.cat([classify(image) for image in data.images.split(1)])


def count_right(scores: Tensor, data: Digits) -> int:
    return int((scores.argmax(1) == data.labels).sum())


def quality(scores: Tensor, exact: Tensor, data: Digits) -> dict[str, str]:
    """Return the accuracy of some scores, and their relative L2 error against the exact ones."""
    right, count = count_right(scores, data), len(data.labels)
    return {
        "Accuracy": f"{right / count:.2%} ({right} of {count})",
        "Error": f"{(scores - exact).norm() / exact.norm():.4f}",
    }


def measure(targets: Sequence[str]) -> list[dict[str, str]]:
    """Train the model, and return a table row for PyTorch and one for each target."""
    # A model this small trains faster on one thread, and to the same weights on any machine size.
    torch.set_num_threads(1)
    training, test = load_data()
    model = train(training)
    weights = naturalsize(sum(parameter.nbytes for parameter in model.parameters()))
    exact = scores_of(model, test)
    rows = [{"Target": "PyTorch, float32", **quality(exact, exact, test), "Size": weights}]
    for target in targets:
        program = compile_int8(model, training, target)
        report = program.report
        rows.append(
            {
                "Target": f"{target}, int8",
                **quality(scores_of(program.run, test), exact, test),
                "Size": naturalsize(report.file_bytes),
                "Memory": naturalsize(report.memory.arena_bytes + report.memory.scratch_bytes),
                "Fallbacks": str(len(report.fallbacks)),
            }
        )
    return rows


def main() -> None:
    targets = [
        name
        for name, target in plugins.targets().items()
        if any(scheme.name == "int8" for scheme in target.schemes)
    ]
    rows = measure(targets)
    print("Handwritten digits:")
    print(tabulate(rows, headers="keys"))


if __name__ == "__main__":
    main()
