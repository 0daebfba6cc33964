"""Saves a compiled model with its side files, and spares the side files of other models.

Runners and libraries look for names such as `tokenizer.json`, so two models in one folder may want
the same name. Each model's description, `<file>.json`, records the side files that were written for
it. Only such a file is ever replaced, and only if no other model's description lists it.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from lowerdeck import LowerdeckError, Program, plugins
from lowerdeck.backend import replacing

_OWNED = "written_by_lowerdeck"
"""The key in a description under which the SHA-256 of each side file stands, by name."""


def checked_output(output: Path | None, model: str, target: str, read: Sequence[Path]) -> Path:
    """Return where the command writes, and raise now if it could not, or would harm an input."""
    serializer = plugins.find_serializer(plugins.find_target(target))
    output = output or Path(Path(model).resolve().name + serializer.suffix)
    if not output.parent.is_dir() or not os.access(output.parent, os.W_OK):
        raise LowerdeckError(f"Cannot write {output}. Choose a folder that exists and is writable.")
    if output.is_dir() and not serializer.writes_folders:
        raise LowerdeckError(f"Cannot write {output}: it is a folder. Name a file with -o.")
    own_files = Path(model).glob("*") if Path(model).is_dir() else ()
    for path in (*read, *(each for each in own_files if each.suffix != serializer.suffix)):
        if output.exists() and path.exists() and output.samefile(path):
            raise LowerdeckError(f"Writing {output} would overwrite {path}. Name another with -o.")
    return output


def save(
    program: Program, path: Path, side_files: Mapping[str, bytes], facts: Mapping[str, Any]
) -> list[Path]:
    """Write the program, its side files and its description, or if that fails, none of them."""
    folder, description = path.parent, path.with_name(f"{path.name}.json")
    others = (each for each in folder.glob("*.json") if each != description)
    shared = {name for each in others if each.with_suffix("").exists() for name in _owned(each)}
    ours = _owned(description) - shared

    def is_free(name: str, data: bytes) -> bool:
        file = folder / name
        return name in ours or not file.exists() or (file.is_file() and file.read_bytes() == data)

    # The files of one tokenizer belong together, so either all get the model's name or none.
    prefix = "" if all(is_free(*each) for each in side_files.items()) else f"{path.stem}."
    files = {prefix + name: data for name, data in side_files.items()}
    if taken := [name for name, data in files.items() if not is_free(name, data)]:
        raise LowerdeckError(
            f"Writing {path} would overwrite {folder / taken[0]}, which was not written for it. "
            "Choose another name or folder."
        )
    # A file that the user put there stays the user's, even if this model's is the same.
    written = {
        name: data
        for name, data in files.items()
        if name in ours or name in shared or not (folder / name).exists()
    }
    document = {
        **facts,
        "files": {name.removeprefix(prefix): name for name in files},
        _OWNED: {name: _digest(data) for name, data in written.items()},
    }
    contents = written | {description.name: json.dumps(document, indent=2).encode() + b"\n"}
    with ExitStack() as stack:
        for name, data in contents.items():
            file = stack.enter_context(replacing(folder / name))
            file.write(data)
            file.flush()
        program.save(path)
    for name in ours - set(files):
        (folder / name).unlink()
    return [path, *(folder / name for name in files), description]


def _owned(description: Path) -> set[str]:
    """Return the side files that a description lists, if they are still as they were written."""
    try:
        digests = dict(json.loads(description.read_bytes())[_OWNED])
    except (OSError, ValueError, KeyError, TypeError):
        return set()
    files = (file for file in description.parent.iterdir() if file.name in digests)
    return {x.name for x in files if x.is_file() and _digest(x.read_bytes()) == digests[x.name]}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
