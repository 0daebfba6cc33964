"""Selects, from the C in `c/kernels` and `c/standins`, the definitions that a model needs.

Each file is an opening comment and then definitions, separated by blank lines. A function whose
name ends in `_T` or `_T_R` is a template: asking for `ld_sum_f32` gives `ld_sum_T` with float for
`T`, unless a function of exactly that name exists. In a template, `T_MIN` and `T_MAX` are the
limits of `T`, and `ACCUM` is the type that accumulates sums of it.
"""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources

from lowerdeck.c_folder import C_TYPES
from lowerdeck_hifi.kernels import TYPE_CODES

C_FOLDER = resources.files("lowerdeck_hifi") / "c"

_FOLDERS = ("kernels", "standins")
_DEFINED = re.compile(r"^(?:#define (\w+)|static [^(]*?(\w+)\(|\} (\w+);)", re.MULTILINE)
_USED = re.compile(r"\b(?:ld_|LD_|xa_nn_|get_softmax)\w+")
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


def packaged(folder: str) -> dict[str, str]:
    """Return the text of each C file in `c/kernels` or `c/standins`, by file name."""
    files = (C_FOLDER / folder).iterdir()
    return dict(sorted((file.name, file.read_text(encoding="ascii")) for file in files))


@functools.cache
def _definitions() -> tuple[dict[str, str], dict[str, _Definition]]:
    """Return each file's opening comment by its path, and each definition by its name."""
    headings, definitions = {}, {}
    for folder in _FOLDERS:
        for name, text in packaged(folder).items():
            path = f"{folder}/{name}"
            headings[path], *blocks = re.split(r"\n\n(?=\S)", text.strip())
            for block in blocks:
                (groups,) = _DEFINED.findall(block)
                definitions["".join(groups)] = _Definition(path, block)
    return headings, definitions


@functools.cache
def _find(name: str) -> _Definition:
    """Return the definition of a name, instantiating a template if there is no exact one."""
    definitions = _definitions()[1]
    if name in definitions:
        return definitions[name]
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


def headers_for(functions: Iterable[str]) -> dict[str, str]:
    """Return headers, by path, that define these functions and everything that they use.

    Every function is static, so that two models in one firmware never collide.
    """
    blocks: dict[str, list[str]] = {}
    includes: dict[str, set[str]] = {}
    seen: set[str] = set()

    def add(name: str) -> None:
        seen.add(name)
        definition = _find(name)
        code = re.sub(r"/\*.*?\*/", "", definition.text, flags=re.DOTALL)
        for used in _USED.findall(code):
            includes.setdefault(definition.path, set()).add(_find(used).path)
            if used not in seen:
                add(used)
        blocks.setdefault(definition.path, []).append(definition.text)

    for function in functions:
        if function not in seen:
            add(function)
    return {path: _header(path, includes[path] - {path}, blocks[path]) for path in sorted(blocks)}


def _header(path: str, includes: set[str], blocks: list[str]) -> str:
    guard = "LD_" + re.sub(r"\W", "_", path).upper()
    lines = [_definitions()[0][path], f"#ifndef {guard}", f"#define {guard}"]
    lines += [f'#include "{other.partition("/")[2]}"' for other in sorted(includes)]
    return "\n\n".join(["\n".join(lines), *blocks, "#endif\n"])
