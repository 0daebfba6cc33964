"""Identifies files that users pass by mistake, from their first bytes. Nothing is unpickled."""

import re
import zipfile
from pathlib import Path

HOW_TO_EXPORT = (
    "Build the model in Python, load its weights, and write it with "
    "`torch.export.save(torch.export.export(model.eval(), inputs), path)`."
)
EXPORTED_GRAPH = re.compile(r"models/[^/]+\.json$")
"""Matches the member of a `.pt2` archive that holds a graph."""
EXPORTED_PROGRAM = "an exported model"

_HEAD_BYTES = 1 << 16
_LEGACY_CHECKPOINT = re.compile(
    rb"\x80[\x02-\x05].{0,9}\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20", re.DOTALL
)
_SIGNATURES = {
    rb"\x93NUMPY": "a NumPy array",
    rb'.{4}\0{4}\{\s*"': "a safetensors checkpoint",
    # A FlatBuffer whose identifier is two letters and a version.
    rb".{4}[A-Z]{2}\d\d": "a compiled program or its weights",
    rb".{4}TFL3": "a TensorFlow Lite model",
    rb"GGUF": "a GGUF model",
    rb"\x89HDF": "an HDF5 file",
    rb"version https://git-lfs": "a Git LFS pointer, whose content `git lfs pull` fetches",
    rb"\x80[\x02-\x05]": "a Python pickle",
    # A protobuf message that starts with a small version number, and then a string or the graph.
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x32\x3a\x42]": "an ONNX model",
    rb"\Z": "an empty file",
}


def identify(path: Path) -> str | None:
    """Return a phrase such as "an ONNX model", or None for an unknown or unreadable file."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        if head.startswith(b"PK"):
            return _identify_archive(path)
    # A damaged archive can raise nearly anything.
    except Exception:
        return None
    if _LEGACY_CHECKPOINT.match(head):
        return f"{_identify_checkpoint(head)}, in its old format"
    kinds = (kind for start, kind in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return next(kinds, None)


def _identify_archive(path: Path) -> str | None:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if any(map(EXPORTED_GRAPH.search, names)):
            return EXPORTED_PROGRAM
        if any(name.endswith("/constants.pkl") for name in names):
            return "a TorchScript file"
        for name in names:
            if name.endswith("/data.pkl"):
                with archive.open(name) as pickled:
                    return _identify_checkpoint(pickled.read(_HEAD_BYTES))
    is_numpy = names and all(name.endswith(".npy") for name in names)
    return "an archive of NumPy arrays" if is_numpy else None


def _identify_checkpoint(pickled: bytes) -> str:
    holds_module = b"_parameters" in pickled and b"_buffers" in pickled
    return "a checkpoint from `torch.save`" + (" of a whole module" if holds_module else "")
