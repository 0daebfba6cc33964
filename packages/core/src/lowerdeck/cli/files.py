"""Identifies a compiled file, finds a runner for it, and formats its description."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from lowerdeck import plugins
from lowerdeck.backend import Description, Runner
from lowerdeck.cli.overwriting import with_contents
from lowerdeck.errors import FormatError, LowerdeckError
from lowerdeck.frontend.capture.file_kinds import EXPORTED_PROGRAM, identify
from lowerdeck.ir import Port
from lowerdeck.report.ports import format_port, methods_to_dict, port_to_dict

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def describe(path: Path) -> Description:
    """Return the description from the first installed serializer that recognizes the file."""
    serializers = plugins.serializers().values()
    candidates = (each for each in serializers if each.writes_folders == path.is_dir())
    if description := _first_answer(candidates, lambda each: each.describe(path)):
        return description
    if (kind := identify(path)) == EXPORTED_PROGRAM:
        raise FormatError(f"{path} is {kind}: compile it first, with `lowerdeck compile`.")
    known = ", ".join(sorted({serializer.suffix for serializer in serializers})) or "none"
    raise FormatError(
        f"{path} is {f'{kind}, and ' if kind else ''}not in a format of any installed backend "
        f"({known}). To make one, export the model with `torch.export.save`, and then compile it "
        "with `lowerdeck compile`."
    )


def parts_of(path: Path, description: Description) -> list[Path]:
    """Return the files that a compiled model consists of."""
    companions = map(path.with_suffix, description.companions)
    return [*with_contents([path]), *filter(os.path.exists, companions)]


def find_runner(path: Path, description: Description) -> Runner:
    """Return a runner that accepts the file, and prefer a real runtime to a stand-in."""
    runners = sorted(plugins.runners(), key=lambda each: each.is_stand_in)
    if runner := _first_answer(runners, lambda each: each if each.accepts(description) else None):
        return runner
    raise LowerdeckError(
        f"No installed backend can run {path}. Install the one that it was compiled for."
    )


def _first_answer(
    candidates: Iterable[Item], ask: Callable[[Item], Answer | None]
) -> Answer | None:
    """Ask each plugin's serializer or runner about a file, and return the first answer.

    An exception is raised only if none answers, so that a faulty plugin cannot block the files of
    another. A `LowerdeckError`, such as the report of a damaged file, goes before a crash.
    """
    errors: list[Exception] = []
    for candidate in candidates:
        try:
            if answer := ask(candidate):
                return answer
        except Exception as error:
            errors.append(error)
    if errors:
        raise next((each for each in errors if isinstance(each, LowerdeckError)), errors[0])
    return None


def ports_of(description: Description, method: str | None) -> tuple[Sequence[Port], Sequence[Port]]:
    """Return the inputs and outputs of a method, or of the main method if none is named."""
    main = description.inputs, description.outputs
    methods = description.methods or {"forward": main}
    if method and method not in methods:
        raise LowerdeckError(f"The file has no method `{method}`. It has: {', '.join(methods)}.")
    return methods[method] if method else main


def to_dict(description: Description) -> dict[str, Any]:
    """Return the description as `lowerdeck inspect --json` prints it."""
    return {
        "format": description.format,
        "inputs": list(map(port_to_dict, description.inputs)),
        "outputs": list(map(port_to_dict, description.outputs)),
        **description.details,
        **({"ends": methods_to_dict(description.methods)} if len(description.methods) > 1 else {}),
    }


def to_rows(description: Description) -> list[tuple[str, str]]:
    """Return the description as the rows of the table that `lowerdeck inspect` prints."""

    def text(detail: Any) -> str:
        if isinstance(detail, dict):
            return "\n".join(f"{key}: {value}" for key, value in detail.items()) or "none"
        if not isinstance(detail, list):
            return str(detail)
        are_sentences = any(" " in str(item) for item in detail)
        return ("\n" if are_sentences else ", ").join(map(str, detail))

    ports = {"": (description.inputs, description.outputs)}
    if len(description.methods) > 1:
        ports = {f"{name}.": each for name, each in description.methods.items()}
    return [
        ("format", description.format),
        *(
            (prefix + port.name, format_port(port))
            for prefix, (inputs, outputs) in ports.items()
            for port in (*inputs, *outputs)
        ),
        *((name.replace("_", " "), text(detail)) for name, detail in description.details.items()),
    ]
