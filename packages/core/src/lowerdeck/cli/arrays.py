"""Tensors in NumPy files, as people save them."""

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

from lowerdeck.backend.artifact import replacing
from lowerdeck.errors import FormatError, LowerdeckError
from lowerdeck.frontend.archive import open_zip
from lowerdeck.ir import TensorType, dtype_name

_PREVIEW_ELEMENTS = 6


def read(path: Path) -> list[tuple[str, NDArray[Any]]]:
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
        raise FormatError(
            f"{path} is damaged, or is not a .npy or .npz file of plain arrays. Save tensors with "
            "`numpy.save` or `numpy.savez`."
        ) from error


def _read_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> NDArray[Any]:
    # Read whole, as only that verifies the member's checksum.
    data = archive.read(entry)
    return _read_array(io.BytesIO(data), len(data))


def _read_array(file: IO[bytes], size: int) -> NDArray[Any]:
    """NumPy allocates what a header claims before it reads, so the claim is checked first."""
    is_first_version = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (
        npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    )(file)
    if math.prod(shape) * dtype.itemsize > size:
        raise ValueError("the array is cut short")
    file.seek(0)
    return np.asarray(npy.read_array(file, allow_pickle=False))


def convert(name: str, array: NDArray[Any], dtype: torch.dtype) -> torch.Tensor:
    """Floats may round to the model's precision; any other conversion must be exact."""
    if array.dtype.kind not in "biuf":
        raise LowerdeckError(f"The array for `{name}` holds {array.dtype}, not real numbers.")
    given = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    converted = given.to(dtype)
    if not dtype.is_floating_point and not torch.equal(converted.double(), given.double()):
        raise LowerdeckError(
            f"`{name}` is {dtype_name(dtype)}, which cannot hold the values of the given "
            f"{array.dtype} array."
        )
    return converted


def stacked(results: Sequence[Any]) -> Any:
    """One call's result as it is, and those of several along a new first axis."""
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
    return [
        (
            name,
            str(TensorType.of(result))
            if isinstance(result, torch.Tensor)
            else type(result).__name__,
            np.array2string(_as_array(result).ravel(), precision=4, threshold=_PREVIEW_ELEMENTS),
        )
        for name, result in outputs.items()
    ]
