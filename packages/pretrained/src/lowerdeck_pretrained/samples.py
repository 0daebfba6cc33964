"""Reads calibration data in the forms that people keep it, and makes samples when there is none."""

import codecs
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image, ImageOps

from lowerdeck import LowerdeckError

Item = TypeVar("Item")
Audio = np.ndarray[Any, np.dtype[np.float32]]

ARRAY_SUFFIXES = (".npy", ".npz")
_TEXT_SUFFIXES = (".txt", ".md", ".rst", ".csv", ".tsv", ".json", ".jsonl", "")
_PROSE_TOPICS = ("execmodel", "objects", "exceptions", "truth")
_HELD_OUT_SHARE = 8
_MADE_IMAGES = 8


def spread(items: Sequence[Item], most: int) -> list[Item]:
    """Return at most `most` items, evenly spaced, so that all parts of the data count."""
    count = min(len(items), most)
    return [items[index * len(items) // count] for index in range(count)]


def held_out(items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Split samples into those to calibrate on and those to verify on.

    If there are few, all are verified on, and the last quarter is not calibrated on.
    """
    if len(items) < 2 * _HELD_OUT_SHARE:
        return list(items[: len(items) - len(items) // 4]), list(items)
    kept = [item for index, item in enumerate(items, 1) if index % _HELD_OUT_SHARE]
    return kept, list(items[_HELD_OUT_SHARE - 1 :: _HELD_OUT_SHARE])


def read_text(paths: Sequence[Path]) -> str:
    """Return the text of some files and folders, or without any, English prose."""
    if not paths:
        # Every Python has these parts of its language reference.
        prose = " ".join(
            " ".join(topics[name].partition("\n\n")[2].split()) for name in _PROSE_TOPICS
        )
        return prose.replace(". ", ".\n")
    text = "\n".join(_decoded(path) for path in _files(paths, _TEXT_SUFFIXES, "text"))
    if not text.strip():
        raise LowerdeckError(f"{paths[0]} holds no text. Give text like the model's real inputs.")
    return text.replace("\r\n", "\n")


def read_sentences(paths: Sequence[Path], most: int) -> list[str]:
    """Return up to `most` of the lines that `read_text` finds."""
    return spread([line.strip() for line in read_text(paths).splitlines() if line.strip()], most)


def _decoded(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    if b"\0" in data:
        raise LowerdeckError(f"{path} is not a text file. This model is calibrated on plain text.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        # Windows editors save Western text in this encoding.
        return data.decode("cp1252", errors="replace")


def image_files(paths: Sequence[Path], most: int) -> list[Path]:
    """Return up to `most` files of images or arrays, from some files and folders."""
    readable = (name for name, kind in Image.registered_extensions().items() if kind in Image.OPEN)
    return spread(_files(paths, {*readable, *ARRAY_SUFFIXES}, "image"), most)


def read_image(path: Path) -> Image.Image:
    """Return a picture in RGB, turned upright as its camera recorded."""
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except OSError as error:
        raise LowerdeckError(
            f"Cannot read {path} as an image: {error}. Give JPEG or PNG files, or a folder of them."
        ) from error


def made_images() -> Iterator[Image.Image]:
    """Yield pictures of coloured clouds, which like photographs have detail at every scale."""
    random, size = np.random.default_rng(0), 256
    for _ in range(_MADE_IMAGES):
        layers = [
            Image.fromarray(random.integers(256, size=(cells, cells, 3), dtype=np.uint8))
            for cells in (3, 6, 16, 64)
        ]
        enlarged = [np.asarray(layer.resize((size, size))) for layer in layers]
        yield Image.fromarray(np.average(enlarged, axis=0, weights=(8, 4, 2, 1)).astype(np.uint8))


def audio_files(paths: Sequence[Path], most: int) -> list[Path]:
    """Return up to `most` files of audio or arrays, from some files and folders."""
    return spread(_files(paths, (".wav", *ARRAY_SUFFIXES), "WAV"), most)


def read_audio(path: Path, rate: int) -> Audio:
    """Return a WAV file as one channel of samples between -1 and 1, at `rate` a second."""
    # SciPy takes a second to load, and only audio needs it.
    from scipy import signal
    from scipy.io import wavfile

    try:
        with warnings.catch_warnings(action="ignore", category=wavfile.WavFileWarning):
            own_rate, data = wavfile.read(path)
        if not data.size:
            raise ValueError("It is empty")
    except (ValueError, EOFError) as error:
        raise LowerdeckError(
            f"Cannot read {path} as audio: {error}. Convert your recordings to WAV files."
        ) from error
    if data.dtype.kind in "iu":
        limits = np.iinfo(data.dtype)
        data = (data.astype(np.float64) - limits.min) / (limits.max - limits.min + 1) * 2 - 1
    mono = data.reshape(len(data), -1).mean(axis=1)
    return np.asarray(signal.resample_poly(mono, rate, own_rate), np.float32)


def made_audio(rate: int) -> Iterator[Audio]:
    """Yield two sounds that have the pitch, the overtones and the rhythm of a voice."""
    random = np.random.default_rng(0)
    for seconds, pitch in ((4, 120), (2, 210)):
        time = np.arange(seconds * rate) / rate
        phase = 2 * np.pi * np.cumsum(pitch * (1 + 0.2 * np.sin(3 * time))) / rate
        voice = sum(np.sin(overtone * phase) / overtone for overtone in range(1, 16))
        syllables = np.sin(4 * np.pi * time) ** 2
        yield (0.2 * voice * syllables + random.normal(0, 0.003, len(time))).astype(np.float32)


def read_arrays(path: Path, shape: Sequence[int]) -> list[torch.Tensor]:
    """Return the inputs in a NumPy file, which are preprocessed already and each have `shape`."""
    try:
        loaded = np.load(path)
        arrays = [loaded] if isinstance(loaded, np.ndarray) else list(loaded.values())
    except (ValueError, EOFError) as error:
        raise LowerdeckError(f"Cannot read {path} as NumPy arrays: {error}") from error
    sample = tuple(shape[1:])
    for array in arrays:
        if array.shape[-len(sample) :] != sample or array.dtype.kind != "f" or not array.size:
            raise LowerdeckError(
                f"{path} holds {array.dtype}{list(array.shape)}, but the preprocessor's results "
                f"are floats of the shape {list(sample)}. Give those, or the original files."
            )
    return [x for array in arrays for x in torch.tensor(array).float().reshape(-1, *shape)]


def _files(paths: Sequence[Path], suffixes: Collection[str], kind: str) -> list[Path]:
    """Return the files among `paths`, and the files with these suffixes inside the folders."""
    files = []
    for path in paths:
        if not path.exists():
            raise LowerdeckError(f"The calibration data {path} does not exist.")
        found = (
            [path]
            if not path.is_dir()
            else [
                file
                for file in sorted(path.rglob("*"))
                if file.is_file()
                and file.suffix.lower() in suffixes
                and not any(part.startswith(".") for part in file.relative_to(path).parts)
            ]
        )
        if not found:
            raise LowerdeckError(
                f"{path} holds no {kind} files, which this model is calibrated on."
            )
        files += found
    return files
