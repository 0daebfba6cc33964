"""Models that label an image."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoImageProcessor, AutoModelForImageClassification

from lowerdeck import LowerdeckError
from lowerdeck_pretrained import samples
from lowerdeck_pretrained.checkpoint import Checkpoint
from lowerdeck_pretrained.comparison import by_top_class
from lowerdeck_pretrained.tasks.task import (
    Call,
    Interface,
    Method,
    Request,
    Runners,
    Task,
    labels_of,
)

_MOST_IMAGES = 128


class Logits(nn.Module):
    """A model that takes preprocessed pixels, and returns the logits of their classes."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: Tensor) -> Tensor:
        logits: Tensor = self.model(pixel_values=pixel_values).logits
        return logits


class ImageClassifier(Task):
    """A classifier of images of the size that its preprocessor makes."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        if request.context:
            raise LowerdeckError("An image classifier reads no tokens. Leave out --context.")
        processor = checkpoint.preprocessor(AutoImageProcessor)
        is_grey = getattr(checkpoint.config, "num_channels", 3) == 1

        def pixels_of(image: Image.Image) -> Tensor:
            processed = processor(image.convert("L") if is_grey else image, return_tensors="pt")
            pixels: Tensor = processed["pixel_values"].float().contiguous()
            return pixels

        made = list(map(pixels_of, samples.made_images()))
        given = [
            x
            for path in samples.image_files(request.calibration, _MOST_IMAGES)
            for x in (
                samples.read_arrays(path, made[0].shape)
                if path.suffix in samples.ARRAY_SUFFIXES
                else [pixels_of(samples.read_image(path))]
            )
        ]
        if len({x.shape for x in given}) > 1:
            raise LowerdeckError(
                "The model's preprocessor leaves these images in different sizes, but the file "
                "takes one. Crop them to one shape."
            )
        self._images, self._unseen = samples.held_out(samples.spread(given, _MOST_IMAGES) or made)
        self._module = Logits(checkpoint.model(AutoModelForImageClassification)).eval()
        labels, (height, width) = labels_of(checkpoint.config), self._unseen[0].shape[-2:]
        self.measure = by_top_class
        self.interface = Interface(
            f"a classifier of images of {width} by {height} pixels, with {len(labels)} classes",
            {"forward": Method(self._module, (self._unseen[0],))},
            labels=labels,
        )

    def calibration(self) -> Mapping[str, Sequence[Call]]:
        return {"forward": [(x,) for x in self._images]}

    def results(self, compiled: Runners) -> tuple[Tensor, Tensor]:
        actual, expected = (
            torch.cat([run(x) for x in self._unseen]) for run in (compiled["forward"], self._module)
        )
        return actual, expected
