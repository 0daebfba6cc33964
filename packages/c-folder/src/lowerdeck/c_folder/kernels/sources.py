"""Selects, from files of portable C, the definitions that a model needs.

Each file is an opening comment and then definitions, separated by blank lines. A function whose
name ends in `_T` or `_T_R` is a template: asking for `ld_sum_f32` gives `ld_sum_T` with float for
`T`, unless a function of exactly that name exists. In a template, `T_MIN` and `T_MAX` are the
limits of `T`, and `ACCUM` is the type that accumulates sums of it.
"""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from importlib.resources.abc import Traversable

import torch

from lowerdeck.c_folder.types import C_TYPES

TYPE_CODES = {
    torch.float32: "f32",
    torch.bool: "i8",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
"""The suffix that names the element type in a kernel's name, as in `ld_sum_f32`."""

_DEFINED = re.compile(r"^(?:#define (\w+)|static [^(]*?(\w+)\(|\} (\w+);)", re.MULTILINE)
_ELEMENT_TYPES = {code: C_TYPES[dtype] for dtype, code in TYPE_CODES.items()}
_CODE = "|".join(_ELEMENT_TYPES)
_INSTANCE = re.compile(rf"(\w+?)_({_CODE})(?:_({_CODE}))?")
_ACCUMULATORS = {"f32": "float", "i8": "int", "u8": "int"}
_LIMITS = {
    "f32": ("-INFINITY", "INFINITY"),
    "u8": ("0", "UINT8_MAX"),
    **{f"i{bits}": (f"INT{bits}_MIN", f"INT{bits}_MAX") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class _Definition:
    path: str
    text: str


class Sources:
    """The portable kernels' C, which goes to `kernels/` in a model's folder, and a backend's own.

    `folders` holds the backend's folders of C, by their names in a model's folder. `prefixes` are
    the beginnings of the names that they define, other than `ld_` and `LD_`.
    """

    def __init__(
        self, folders: Mapping[str, Traversable] | None = None, prefixes: Sequence[str] = ()
    ) -> None:
        self._folders = [("kernels", resources.files(__package__) / "c"), *(folders or {}).items()]
        self._used = re.compile(rf"\b(?:{'|'.join(['ld_', 'LD_', *prefixes])})\w+")

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The whole text of each C file, by its path in a model's folder."""
        found = ((name, file) for name, folder in self._folders for file in folder.iterdir())
        texts = {f"{name}/{file.name}": file.read_text(encoding="ascii") for name, file in found}
        return dict(sorted(texts.items()))

    def headers_for(self, functions: Iterable[str]) -> dict[str, str]:
        """Return headers, by path, that define these functions and everything that they use.

        Every function is static, so that two models in one firmware never collide.
        """
        blocks: dict[str, list[str]] = {}
        includes: dict[str, set[str]] = {}
        seen: set[str] = set()

        def add(name: str) -> None:
            seen.add(name)
            definition = self._find(name)
            code = re.sub(r"/\*.*?\*/", "", definition.text, flags=re.DOTALL)
            for used in self._used.findall(code):
                includes.setdefault(definition.path, set()).add(self._find(used).path)
                if used not in seen:
                    add(used)
            blocks.setdefault(definition.path, []).append(definition.text)

        for function in functions:
            if function not in seen:
                add(function)
        return {
            path: self._header(path, includes.get(path, set()) - {path}, blocks[path])
            for path in sorted(blocks)
        }

    @functools.cached_property
    def _definitions(self) -> dict[str, _Definition]:
        definitions = {}
        for path, text in self.files.items():
            for block in _blocks(text)[1:]:
                (groups,) = _DEFINED.findall(block)
                definitions["".join(groups)] = _Definition(path, block)
        return definitions

    def _find(self, name: str) -> _Definition:
        """Return the definition of a name, instantiating a template if there is no exact one."""
        if name not in self._definitions:
            self._definitions[name] = _instantiate(name, self._definitions)
        return self._definitions[name]

    def _header(self, path: str, includes: set[str], blocks: list[str]) -> str:
        guard = "LD_" + re.sub(r"\W", "_", path).upper()
        lines = [_blocks(self.files[path])[0], f"#ifndef {guard}", f"#define {guard}"]
        lines += [f'#include "{other.partition("/")[2]}"' for other in sorted(includes)]
        return "\n\n".join(["\n".join(lines), *blocks, "#endif\n"])


def _blocks(text: str) -> list[str]:
    """Split a file into its opening comment and its definitions."""
    return re.split(r"\n\n(?=\S)", text.strip())


def _instantiate(name: str, definitions: Mapping[str, _Definition]) -> _Definition:
    instance = _INSTANCE.fullmatch(name)
    assert instance, f"no C defines {name}"
    base, *codes = filter(None, instance.groups())
    template = definitions["_".join([base, *"TR"[: len(codes)]])]
    words = {"ACCUM": _ACCUMULATORS.get(codes[0], "long long")}
    for letter, code in zip("TR", codes, strict=False):
        least, most = _LIMITS[code]
        words |= {letter: _ELEMENT_TYPES[code], f"{letter}_MIN": least, f"{letter}_MAX": most}
    text = re.sub(r"_T_R\b", "_" + "_".join(codes), template.text)
    text = re.sub(r"_T\b", f"_{codes[0]}", text)
    return _Definition(template.path, re.sub(r"\w+", lambda w: words.get(w[0], w[0]), text))
