"""Writes a compiled model as a folder of C99, and builds and runs such a folder on the host.

A backend's lowerings write calls to an `Emitter`, which places the tensors in one arena and returns
a `Plan`. `FolderFormat.write` turns that plan, and the `Library` that defines the called functions,
into the folder. docs/c-folder.md has an example.
"""

from lowerdeck.c_folder.emitter import Emitter
from lowerdeck.c_folder.folder import FolderFormat
from lowerdeck.c_folder.library import Library
from lowerdeck.c_folder.options import name_option
from lowerdeck.c_folder.plan import SCRATCH, Argument, Call, Plan, Pointer, Scratch
from lowerdeck.c_folder.selftest import Tolerance, tolerance_for
from lowerdeck.c_folder.types import C_TYPES, types_exist_in_c

__all__ = [
    "C_TYPES",
    "SCRATCH",
    "Argument",
    "Call",
    "Emitter",
    "FolderFormat",
    "Library",
    "Plan",
    "Pointer",
    "Scratch",
    "Tolerance",
    "name_option",
    "tolerance_for",
    "types_exist_in_c",
]
