"""Finds the calls that files hold: one or many, stacked or apart, named or in order."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowerdeck.cli.arrays import convert, read
from lowerdeck.errors import LowerdeckError
from lowerdeck.inputs import check_inputs
from lowerdeck.ir import Port, TensorType, dims

Array = NDArray[Any]
Found = tuple[Path, Array]


def load_calls(
    paths: Sequence[Path], ports: Sequence[Port], fill_last: bool = False
) -> list[list[Any]]:
    """For each call, one value for each port.

    With `fill_last`, samples that are too few for a last batch are joined by those before them.
    """
    types = {port.name: port.type for port in ports if port.type}
    columns = {
        name: [
            (path, piece)
            for path, array in found
            for piece in _split(path, name, array, types[name], fill_last)
        ]
        for name, found in _by_input(paths, types).items()
    }
    counts = {len(column) for column in columns.values()} or {1}
    if len(counts) > 1:
        listed = ", ".join(f"{len(column)} for `{name}`" for name, column in columns.items())
        raise LowerdeckError(f"The inputs need as many samples each, but the files hold {listed}.")
    if counts == {0}:
        raise LowerdeckError(f"There are no samples in {', '.join(map(str, paths))}.")
    return [
        _call({name: column[i] for name, column in columns.items()}, ports)
        for i in range(max(counts))
    ]


def _call(found: dict[str, Found], ports: Sequence[Port]) -> list[Any]:
    try:
        inputs = [
            convert(p.name, found[p.name][1], p.type.dtype) if p.type else p.literal for p in ports
        ]
        check_inputs(ports, inputs)
    except LowerdeckError as error:
        files = ", ".join(dict.fromkeys(str(path) for path, _ in found.values()))
        raise LowerdeckError(f"In {files}: {error}") from None
    return inputs


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            yield path
            continue
        # Hidden files are the litter of archivers and editors.
        files = [
            file
            for file in path.rglob("*")
            if file.suffix.lower() in (".npy", ".npz")
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        ]
        if not files:
            raise LowerdeckError(f"The folder {path} holds no .npy or .npz file.")
        # Sample 10 comes after sample 9, which matters to a model with state.
        yield from sorted(
            files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), str(file))
        )


def _by_input(paths: Sequence[Path], types: dict[str, TensorType]) -> dict[str, list[Found]]:
    columns: dict[str, list[Found]] = {name: [] for name in types}
    loose: list[tuple[str, Found]] = []
    for path in _files(paths):
        arrays = dict(read(path))
        if types and set(types) <= set(arrays):
            # Whatever else the file holds, such as labels, is no input.
            chosen = [arrays[name] for name in types]
        elif len(arrays) == len(types) and not set(types) & set(arrays):
            chosen = list(arrays.values())
        else:
            loose += [(key, (path, array)) for key, array in arrays.items()]
            continue
        for name, array in zip(types, chosen, strict=True):
            columns[name].append((path, array))

    owners = [
        _input_named(f"{path.parent.name}/{key}", list(types)) or _input_fitting(array, types)
        for key, (path, array) in loose
    ]
    is_in_order = len(loose) == len(types) and not any(path.is_dir() for path in paths)
    if is_in_order and set(owners) != set(types):
        owners = list(types)
    if None in owners or not all(columns[name] or name in owners for name in types):
        needs = ", ".join(f"{name}: {type.with_ranges()}" for name, type in types.items())
        raise LowerdeckError(
            f"The model takes {len(types)} tensors ({needs}), but the files hold {len(loose)} "
            "arrays that cannot be matched to them. Name each array, file or folder after its "
            "input."
        )
    for owner, (_, found) in zip(owners, loose, strict=True):
        columns[str(owner)].append(found)
    return columns


def _input_named(label: str, names: list[str]) -> str | None:
    """The input that a label such as `data/mask_003` or `mask/3` names, or else the only one."""
    matches = [
        (found.end(), len(name), name)
        for name in names
        for found in re.finditer(rf"(?<![a-zA-Z]){re.escape(name)}(?![a-zA-Z])", label)
    ]
    return max(matches)[2] if matches else names[0] if len(names) == 1 else None


def _input_fitting(array: Array, types: dict[str, TensorType]) -> str | None:
    """The only input that an array's shape allows. A compiled file may keep no names."""
    names = [name for name, type in types.items() if _as_calls(array, type, True) is not None]
    return names[0] if len(names) == 1 else None


def _split(path: Path, name: str, array: Array, type: TensorType, fill_last: bool) -> list[Array]:
    if (pieces := _as_calls(array, type, fill_last)) is not None:
        return pieces
    raise LowerdeckError(
        f"In {path}: The input `{name}` must be {type.with_ranges()}, but got an array of shape "
        f"{list(array.shape)}. Give that shape, or whole batches of it stacked along the first "
        "axis."
    )


def _as_calls(array: Array, type: TensorType, fill_last: bool) -> list[Array] | None:
    """An array as the tensors of one or more calls."""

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
        if not batches or len(batches[-1]) >= least:
            return batches
    return None
