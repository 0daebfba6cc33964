"""Reads tensors from NumPy files, and saves and prints results."""

import io
import math
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray

from lowerdeck.backend.destination import replacing
from lowerdeck.errors import FormatError, LowerdeckError
from lowerdeck.frontend.capture.file_kinds import identify
from lowerdeck.frontend.capture.pt2_files import open_zip
from lowerdeck.ir import TensorType, dtype_name

_PREVIEW_ELEMENTS = 6
_REAL_KINDS = "biuf"
_OTHER_KINDS = {
    "c": ("complex numbers", "Stack its real and imaginary parts"),
    "O": ("Python objects", "Make it one array of numbers, with rows of equal length"),
    "S": ("text", "Turn the text into numbers, such as token ids"),
    "U": ("text", "Turn the text into numbers, such as token ids"),
    "M": ("dates", "Convert it with `.astype('int64')`"),
    "m": ("durations", "Convert it with `.astype('int64')`"),
    "V": ("records or raw bytes", "Take one field, or convert it to float32"),
}
"""For each NumPy kind that is not a real number: what the array holds, and what to do."""


def read(path: Path) -> list[tuple[str, NDArray[Any]]]:
    """Return the name and contents of each array in a `.npy` or `.npz` file."""
    try:
        if not zipfile.is_zipfile(path):
            with path.open("rb") as file:
                return [(path.stem, _read_array(file, path.stat().st_size))]
        with open_zip(path) as archive:
            return [
                (entry.filename.removesuffix(".npy"), _read_member(archive, entry))
                for entry in archive.infolist()
            ]
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise LowerdeckError(f"Cannot read {path}: {error.strerror}.") from error
        if (kind := identify(path)) and "NumPy" not in kind:
            raise FormatError(
                f"{path} is {kind}, and samples must be .npy or .npz files. Load the tensors in "
                "Python, and save them with `numpy.save` or `numpy.savez`."
            ) from error
        raise FormatError(
            f"{path} is damaged, or is not a .npy or .npz file of plain arrays. Save tensors with "
            "`numpy.save` or `numpy.savez`."
        ) from error


def _read_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> NDArray[Any]:
    # The member is read whole, because only that verifies its checksum.
    data = archive.read(entry)
    return _read_array(io.BytesIO(data), len(data))


def _read_array(file: IO[bytes], size: int) -> NDArray[Any]:
    """Read one array, after checking the size in its header, which NumPy would allocate."""
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.hasobject:
        # Objects are never unpickled. They may be labels that no input needs, so an empty array of
        # that type is returned instead of an error.
        return np.empty(0, object)
    if math.prod(shape) * dtype.itemsize > size:
        raise ValueError("the array is cut short")
    file.seek(0)
    return np.asarray(npy.read_array(file, allow_pickle=False))


def refuse_non_numeric(path: Path, name: str, array: NDArray[Any]) -> None:
    if array.dtype.kind not in _REAL_KINDS:
        content, advice = _OTHER_KINDS.get(array.dtype.kind, (array.dtype, "Convert it"))
        raise LowerdeckError(
            f"In {path}: The array for `{name}` holds {content}, and inputs must be plain arrays "
            f"of real numbers. {advice}, and save it again."
        )


def can_convert(array: NDArray[Any], dtype: torch.dtype) -> bool:
    """Return whether an array fits a type. Floats may be rounded; other types must be exact."""
    if array.dtype.kind not in _REAL_KINDS:
        return False
    if dtype.is_floating_point or dtype.is_complex:
        return True
    converted = _to_tensor(array, dtype).numpy()
    return np.array_equal(converted, array) and np.array_equal(converted < 0, array < 0)


def convert(name: str, array: NDArray[Any], dtype: torch.dtype) -> torch.Tensor:
    if not can_convert(array, dtype):
        raise LowerdeckError(
            f"`{name}` is {dtype_name(dtype)}, which cannot hold the values of the given "
            f"{array.dtype} array."
        )
    return _to_tensor(array, dtype)


def _to_tensor(array: NDArray[Any], dtype: torch.dtype) -> torch.Tensor:
    readable = array.dtype.newbyteorder("=")
    if array.dtype.type is np.longdouble:
        # Torch has no long double type.
        readable = np.dtype(np.float64 if dtype.is_floating_point else np.int64)
    with np.errstate(all="ignore"):
        return torch.from_numpy(array.astype(readable, order="C")).to(dtype)


def stacked(results: Sequence[Any]) -> Any:
    """Return the result of a single call as it is, and stack those of several on a new axis."""
    if len(results) == 1 or results[0] is None:
        return results[0]
    if len({np.shape(result) for result in results}) > 1:
        raise LowerdeckError("The samples give results of different shapes. Run them one by one.")
    return torch.stack(list(map(torch.as_tensor, results)))


def _as_array(result: Any) -> NDArray[Any]:
    is_bfloat = isinstance(result, torch.Tensor) and result.dtype == torch.bfloat16
    return np.asarray(result.float() if is_bfloat else result)


def save_outputs(path: Path, outputs: Mapping[str, Any]) -> None:
    arrays: dict[str, Any] = {
        name: _as_array(result) for name, result in outputs.items() if result is not None
    }
    with replacing(path) as file:
        np.savez(file, **arrays)


def as_lists(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _as_array(result).tolist() for name, result in outputs.items()}


def preview(outputs: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Return a table row for each output: its name, its type and its first and last elements."""
    rows = []
    for name, result in outputs.items():
        kind = TensorType.of(result) if isinstance(result, torch.Tensor) else type(result).__name__
        elements = _as_array(result).ravel()
        text = np.array2string(elements, precision=4, threshold=_PREVIEW_ELEMENTS)
        rows.append((name, str(kind), text))
    return rows
