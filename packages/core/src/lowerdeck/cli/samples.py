"""Loads the inputs of one or more calls from NumPy files and folders."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lowerdeck.cli.arrays import can_convert, convert, read, refuse_non_numeric
from lowerdeck.cli.matching import Array, Found, Matcher
from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend.inputs import check_inputs
from lowerdeck.ir import Port, TensorType, dims


def load_calls(
    paths: Sequence[Path], ports: Sequence[Port], fill_last: bool = False, keep_short: bool = False
) -> list[list[Any]]:
    """Return the calls that the files hold, each as one value for each port.

    With `fill_last`, a last batch that is too short is filled up with the samples before it.
    With `keep_short`, it is returned as it is, and the caller checks the calls' shapes.
    """
    types = {port.name: port.type for port in ports if port.type}
    files = [(path, dict(read(path))) for path in sample_files(paths)]
    is_users_order = not any(path.is_dir() for path in paths)
    columns = {
        name: [
            (path, sample)
            for path, array in found
            for sample in _split(path, name, array, types[name], fill_last, keep_short)
        ]
        for name, found in Matcher(ports, _could_hold_samples).match(files, is_users_order).items()
    }
    counts = {len(column) for column in columns.values()} or {1}
    if len(counts) > 1:
        listed = ", ".join(f"{len(column)} for `{name}`" for name, column in columns.items())
        raise LowerdeckError(
            f"Every input needs the same number of samples, but the files hold {listed}."
        )
    if counts == {0}:
        raise LowerdeckError(f"There are no samples in {', '.join(map(str, paths))}.")
    return [
        _call({name: column[i] for name, column in columns.items()}, ports, not keep_short)
        for i in range(max(counts))
    ]


def hold_only_integers(paths: Sequence[Path]) -> bool:
    """Return whether none of the files' arrays holds floating-point numbers."""
    return all(array.dtype.kind != "f" for path in sample_files(paths) for _, array in read(path))


def _call(found: dict[str, Found], ports: Sequence[Port], check: bool) -> list[Any]:
    try:
        inputs = [
            convert(p.name, found[p.name][1], p.type.dtype) if p.type else p.literal for p in ports
        ]
        if check:
            check_inputs(ports, inputs)
    except LowerdeckError as error:
        files = ", ".join(dict.fromkeys(str(path) for path, _ in found.values()))
        raise LowerdeckError(f"In {files}: {error}") from None
    return inputs


def sample_files(paths: Sequence[Path]) -> Iterator[Path]:
    """Yield the files among `paths`, and the NumPy files in the folders in natural order."""
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        # Hidden files are skipped, since archivers and editors leave them behind.
        files = [
            file
            for file in path.rglob("*")
            if file.suffix.lower() in (".npy", ".npz")
            and not file.is_dir()
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        ]
        if not files:
            raise LowerdeckError(f"The folder {path} holds no .npy or .npz file.")
        # Sample 10 comes after sample 9, which matters to a model with state.
        yield from sorted(
            files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file))
        )


def _could_hold_samples(array: Array, type: TensorType) -> bool:
    return _as_calls(array, type, fill_last=True) is not None and can_convert(array, type.dtype)


def _split(
    path: Path, name: str, array: Array, type: TensorType, fill_last: bool, keep_short: bool
) -> list[Array]:
    refuse_non_numeric(path, name, array)
    if (samples := _as_calls(array, type, fill_last, keep_short)) is not None:
        return samples
    raise LowerdeckError(
        f"In {path}: The input `{name}` must be {type.with_ranges()}, but got an array of shape "
        f"{list(array.shape)}. Give that shape, or whole batches of it stacked along the first "
        "axis."
    )


def _as_calls(
    array: Array, type: TensorType, fill_last: bool, keep_short: bool = False
) -> list[Array] | None:
    """Split an array into the tensors of one or more calls, or return None if it does not fit.

    The array may be one input, a stack of inputs, one input without its batch axis, or many samples
    joined along the batch axis.
    """

    def fits(sizes: Sequence[int], shape: Sequence[dims.Dim]) -> bool:
        return len(sizes) == len(shape) and all(
            dims.lower(size) <= actual <= dims.upper(size)
            for actual, size in zip(sizes, shape, strict=True)
        )

    if fits(array.shape, type.shape):
        return [array]
    if array.ndim and fits(array.shape[1:], type.shape):
        return list(map(np.asarray, array))
    if fits((1, *array.shape), type.shape):
        return [array[None]]
    if array.ndim and type.rank and fits(array.shape[1:], type.shape[1:]):
        least, most = dims.bounds(type.shape[0])
        batches = [array[start : start + most] for start in range(0, len(array), most)]
        if fill_last and len(array) >= most:
            return [*batches[:-1], array[-most:]]
        if keep_short or not batches or len(batches[-1]) >= least:
            return batches
    return None
