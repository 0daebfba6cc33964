"""Pretrained sentence and image encoders under the default `int8`, on unseen inputs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lowerdeck as ld
from benchmarks.processes import in_parallel
from benchmarks.suite import Results, Row, Settings, Table, at_most, megabytes

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DINOV2 = "facebook/dinov2-small"
ERROR_TARGET = 0.08
BYTES_A_WEIGHT_TARGET = 1.15

_TOKENS = 48
_SIDE = 224

Batches = Sequence[tuple[Tensor, ...]]


@dataclass(frozen=True)
class Encoder:
    """A model that returns one embedding, its calibration batches, and others to test it on."""

    model: nn.Module
    calibration: Batches
    tests: Batches

    def compile(self) -> ld.Program:
        """Compile the model for XNNPACK, under `int8` with default settings."""
        quantize = ld.Quantize("int8", self.calibration)
        return ld.compile(self.model, self.calibration[0], "xnnpack", quantize=quantize)

    def embed(self, forward: Callable[..., Tensor]) -> Tensor:
        """Return the embedding of each test input, as the rows of a matrix."""
        return torch.cat([forward(*batch) for batch in self.tests])

    def bytes_a_weight(self, program: ld.Program) -> float:
        """Return the size of a program's file, over the number of the model's parameters."""
        return program.report.file_bytes / sum(each.numel() for each in self.model.parameters())


class _MeanOfTokens(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        states: Tensor = self.encoder(tokens, mask).last_hidden_state
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class _ClassToken(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, image: Tensor) -> Tensor:
        states: Tensor = self.encoder(image).last_hidden_state
        return states[:, 0]


def sentence_encoder(name: str = MINILM, calibration: int = 32, tests: int = 128) -> Encoder:
    """Load a text encoder, with sentences from Python's language reference."""
    from transformers import AutoModel, AutoTokenizer

    text = " ".join(" ".join(topics.values()).split())
    sentences = sorted(set(re.findall(r"(?<=\. )[A-Z][a-zA-Z ,'-]{30,200}\.", text)))
    order = torch.randperm(len(sentences), generator=torch.Generator().manual_seed(0))
    encoded = AutoTokenizer.from_pretrained(name)(
        [sentences[index] for index in order[: calibration + tests]],
        padding="max_length",
        truncation=True,
        max_length=_TOKENS,
        return_tensors="pt",
    )
    batches = list(zip(encoded.input_ids.split(1), encoded.attention_mask.split(1), strict=True))
    model = _MeanOfTokens(AutoModel.from_pretrained(name)).eval().requires_grad_(False)
    return Encoder(model, batches[:calibration], batches[calibration:])


def image_encoder(name: str = DINOV2, calibration: int = 8, tests: int = 24) -> Encoder:
    """Load an image encoder, with crops of scikit-learn's two sample photographs.

    Calibration sees only the left half of each photograph, and the tests only the right half.
    """
    from sklearn.datasets import load_sample_images
    from transformers import AutoModel

    # The means and deviations of ImageNet's colours, with which these models were trained.
    mean, deviation = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    photos = [(torch.tensor(x) / 255 - mean) / deviation for x in load_sample_images().images]
    generator = torch.Generator().manual_seed(0)

    def below(limit: int) -> int:
        return int(torch.randint(limit, (), generator=generator))

    def crop(number: int, half: int) -> tuple[Tensor]:
        photo = photos[number % len(photos)].permute(2, 0, 1).chunk(2, dim=2)[half]
        side = _SIDE // 2 + below(min(photo.shape[1:]) - _SIDE // 2)
        top, left = (below(size - side) for size in photo.shape[1:])
        square = photo[None, :, top : top + side, left : left + side]
        return (F.interpolate(square, _SIDE, mode="bilinear", antialias=True).contiguous(),)

    model = _ClassToken(AutoModel.from_pretrained(name)).eval().requires_grad_(False)
    return Encoder(
        model, [crop(i, 0) for i in range(calibration)], [crop(i, 1) for i in range(tests)]
    )


def median_error(actual: Tensor, expected: Tensor) -> float:
    """Return the median, over the rows of two matrices, of the relative L2 error."""
    return float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).median())


def run(settings: Settings) -> Results:
    measured = in_parallel(_measure, [MINILM, DINOV2], "Quantizing encoders").values()
    table = Table("Pretrained encoders in int8", [row for row, _ in measured])
    return Results([table], [target for _, targets in measured for target in targets])


def _measure(name: str) -> tuple[Row, list[Row]]:
    encoder = sentence_encoder(name) if name == MINILM else image_encoder(name)
    program = encoder.compile()
    actual, expected = encoder.embed(program.run), encoder.embed(encoder.model)
    error, size = median_error(actual, expected), encoder.bytes_a_weight(program)
    kept = (_nearest_neighbours(actual) == _nearest_neighbours(expected)).float().mean()
    row = {
        "Model": name,
        "Median error": f"{error:.3f}",
        "Least cosine": f"{F.cosine_similarity(actual, expected).min():.4f}",
        "Nearest neighbours kept": f"{kept:.0%} of {len(actual)}",
        "File, MB": megabytes(program.report.file_bytes),
        "Bytes a weight": f"{size:.2f}",
    }
    return row, [
        at_most(f"{name}: median error", error, ERROR_TARGET),
        at_most(f"{name}: bytes a weight", size, BYTES_A_WEIGHT_TARGET),
    ]


def _nearest_neighbours(embeddings: Tensor) -> Tensor:
    """Return, for each row, the index of the other row that has the greatest cosine with it."""
    directions = F.normalize(embeddings, dim=1)
    return (directions @ directions.T).fill_diagonal_(-1).argmax(1)
