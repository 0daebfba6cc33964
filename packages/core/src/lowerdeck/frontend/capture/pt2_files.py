"""Loads a `.pt2` file, and explains what is wrong with one that cannot be loaded."""

import importlib
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.export.pt2_archive._package import load_pt2
from torch.utils import _pytree as pytree

from lowerdeck.errors import FormatError, LowerdeckError
from lowerdeck.frontend.capture.file_kinds import (
    EXPORTED_GRAPH,
    EXPORTED_PROGRAM,
    HOW_TO_EXPORT,
    identify,
)

_CAUSE_LENGTH = 200
_GREATEST_COMPRESSION = 1032
"""The highest ratio that the deflate algorithm can reach."""


def load_program(path: Path) -> ExportedProgram:
    """Return the program in a `.pt2` file, or raise an error that says what the file is instead."""
    if (kind := identify(path)) not in (None, EXPORTED_PROGRAM):
        raise FormatError(f"{path} is {kind}, and holds no exported program. {HOW_TO_EXPORT}")
    try:
        with open_zip(path) as archive:
            _check_contents(path, archive)
            for name in filter(EXPORTED_GRAPH.search, archive.namelist()):
                serialized = archive.read(name).decode()
                _register_missing_containers(serialized)
                if "quantized_decomposed" in serialized:
                    # This registers the operators of PT2E models.
                    importlib.import_module("torch.ao.quantization.fx._decomposed")
        # Unlike `torch.export.load`, `load_pt2` raises its first error and logs no traceback. It
        # gets an open file, because torch would reject a path with another suffix.
        with path.open("rb") as file:
            return load_pt2(file).exported_programs["model"]
    except FormatError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise LowerdeckError(f"Cannot read {path}: {error.strerror}.") from error
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:_CAUSE_LENGTH]
        raise FormatError(
            f"{path} is not a readable .pt2 file ({cause}). If it is one, it is damaged or comes "
            f"from another version of torch. {HOW_TO_EXPORT}"
        ) from error


def open_zip(path: Path) -> zipfile.ZipFile:
    """Open a zip archive after checking the sizes in its directory, which readers allocate."""
    archive, size = zipfile.ZipFile(path), path.stat().st_size
    for entry in archive.infolist():
        ratio = 1 if entry.compress_type == zipfile.ZIP_STORED else _GREATEST_COMPRESSION
        if entry.compress_size > size or entry.file_size > entry.compress_size * ratio:
            archive.close()
            raise zipfile.BadZipFile(f"the size of {entry.filename} is wrong")
    return archive


def _check_contents(path: Path, archive: zipfile.ZipFile) -> None:
    if not any(map(EXPORTED_GRAPH.search, archive.namelist())):
        raise FormatError(f"{path} is an archive, and holds no exported program. {HOW_TO_EXPORT}")
    # Torch loads damaged weights silently. If its checksums were turned off, they are all zero.
    if any(entry.CRC for entry in archive.infolist()) and (damaged := archive.testzip()):
        raise FormatError(f"{path} is corrupt, in its part {damaged}. Copy or export it again.")


def _register_missing_containers(serialized: str) -> None:
    """Register a dict in place of each container class in the graph that this process lacks.

    A model's outputs may be of a library's class, and loading must not need that library.
    """
    for name in re.findall(r'\\"type\\": \\"([\w.<>]+)\\"', serialized):
        if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            _register_as_dict(name)


def _register_as_dict(name: str) -> None:
    container = type(name.rpartition(".")[2], (dict,), {})

    def unflatten(values: Iterable[Any], context: Any) -> Any:
        items = list(values)
        return container(zip(_keys(context, len(items)), items, strict=True))

    pytree.register_pytree_node(
        container,
        lambda mapping: (list(mapping.values()), list(mapping)),
        unflatten,
        serialized_type_name=name,
        flatten_with_keys_fn=lambda mapping: (
            [(pytree.MappingKey(key), value) for key, value in mapping.items()],
            list(mapping),
        ),
    )


def _keys(context: Any, count: int) -> Iterable[Any]:
    """Return the keys in a pytree context: a mapping's keys, or a dataclass's fields.

    The context of a dataclass is the pair [fields, fields that are None].
    """
    match context:
        case [list() as fields, list()] if len(fields) == count:
            return fields
        case list() if len(context) == count:
            return context
    return range(count)
