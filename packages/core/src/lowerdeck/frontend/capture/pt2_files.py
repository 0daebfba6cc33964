"""Loads a `.pt2` file."""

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
"""What deflate can reach."""


def load_program(path: Path) -> ExportedProgram:
    if (kind := identify(path)) not in (None, EXPORTED_PROGRAM):
        raise FormatError(f"{path} is {kind}, and holds no exported program. {HOW_TO_EXPORT}")
    try:
        with open_zip(path) as archive:
            _check_contents(path, archive)
            for name in filter(EXPORTED_GRAPH.search, archive.namelist()):
                serialized = archive.read(name).decode()
                _stand_in_for_containers(serialized)
                if "quantized_decomposed" in serialized:
                    # This registers the operators of PT2E models.
                    importlib.import_module("torch.ao.quantization.fx._decomposed")
        # Unlike `torch.export.load`, this raises its first error, and logs no traceback. It is
        # given an open file, since torch judges a path by its suffix.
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
    """Readers allocate what an archive's directory claims, so the claims are checked first."""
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
    # Torch reads damaged weights without a word. It can be told to write no checksums, as zeros.
    if any(entry.CRC for entry in archive.infolist()) and (damaged := archive.testzip()):
        raise FormatError(f"{path} is corrupt, in its part {damaged}. Copy or export it again.")


def _stand_in_for_containers(serialized: str) -> None:
    """Let a dict stand for each output class, such as a library's, that this process lacks."""
    for name in re.findall(r'\\"type\\": \\"([\w.<>]+)\\"', serialized):
        if name not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE:
            _register_stand_in(name)


def _register_stand_in(name: str) -> None:
    stand_in = type(name.rpartition(".")[2], (dict,), {})

    def unflatten(values: Iterable[Any], context: Any) -> Any:
        items = list(values)
        return stand_in(zip(_keys(context, len(items)), items, strict=True))

    pytree.register_pytree_node(
        stand_in,
        lambda mapping: (list(mapping.values()), list(mapping)),
        unflatten,
        serialized_type_name=name,
        flatten_with_keys_fn=lambda mapping: (
            [(pytree.MappingKey(key), value) for key, value in mapping.items()],
            list(mapping),
        ),
    )


def _keys(context: Any, count: int) -> Iterable[Any]:
    """A mapping's context is its keys, and a dataclass's [fields, fields that are None]."""
    match context:
        case [list() as fields, list()] if len(fields) == count:
            return fields
        case list() if len(context) == count:
            return context
    return range(count)
