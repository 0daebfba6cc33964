"""Loads a `.pt2` file."""

import importlib
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.errors import FormatError, LowerdeckError

_HOW_TO_EXPORT = "Write one with `torch.export.save(torch.export.export(model, inputs), path)`."


def load_program(path: Path) -> ExportedProgram:
    try:
        with zipfile.ZipFile(path) as archive:
            graphs = [
                name for name in archive.namelist() if re.search(r"models/[^/]+\.json$", name)
            ]
            if not graphs:
                raise FormatError(f"{path} holds no exported program. {_HOW_TO_EXPORT}")
            for name in graphs:
                serialized = archive.read(name).decode()
                _stand_in_for_containers(serialized)
                if "quantized_decomposed" in serialized:
                    # This registers the operators of PT2E models.
                    importlib.import_module("torch.ao.quantization.fx._decomposed")
        # An open file, since torch judges a path by its suffix.
        with path.open("rb") as file:
            return torch.export.load(file)
    except OSError as error:
        raise LowerdeckError(f"Cannot read {path}: {error.strerror}.") from error
    except FormatError:
        raise
    except Exception as error:
        raise FormatError(
            f"{path} is not a readable .pt2 file ({error}). {_HOW_TO_EXPORT}"
        ) from error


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
