"""Reads and writes the JSON file that holds the form of each site of a model."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowerdeck import LowerdeckError
from lowerdeck.backend import Choices, Site, replacing

_FORMAT, _VERSION = "lowerdeck-xnnpack-choices", 1
_MARK = json.dumps(_FORMAT).encode()
_MOST_BYTES = 64 << 20
_TUNE_AGAIN = "Write a new one with `tune_for=host` and `save_choices`."


@dataclass(frozen=True)
class ChoicesFile:
    """The contents of a choices file."""

    path: Path
    forms: Mapping[Site, str]
    basis: str
    """How the forms were chosen, as the report said at the time."""

    @staticmethod
    def read(path: Path) -> "ChoicesFile":
        """Read a file, or raise an error that says why it cannot be used."""
        text = _contents(path)
        if _MARK not in text:
            raise LowerdeckError(f"{path} is not a choices file for xnnpack. {_TUNE_AGAIN}")
        try:
            saved = json.loads(text)
            if saved["version"] != _VERSION:
                raise LowerdeckError(
                    f"The choices file {path} has version {saved['version']!r}, and this release "
                    f"reads version {_VERSION}. {_TUNE_AGAIN}"
                )
            return ChoicesFile(path, dict(map(_parse_site, saved["sites"])), str(saved["basis"]))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise LowerdeckError(
                f"The choices file {path} is damaged: {cause}. {_TUNE_AGAIN}"
            ) from error

    def check_matches(self, choices: Choices) -> None:
        """Raise an error unless the file has exactly the sites of a compilation."""
        missing = next((site for site in choices.made if site not in self.forms), None)
        extra = next((site for site in self.forms if site not in choices.made), None)
        if missing:
            place = f"the {missing.kind} at {choices.made[missing].origins[0].source}"
            saved = next((each for each in self.forms if each.is_same_layer(missing)), None)
            cause = (
                f"{place} has the forms {', '.join(missing.forms)}, and the file chose among "
                f"{', '.join(saved.forms)}"
                if saved
                else f"it has no choice for {place}, which is {missing.layer}"
            )
        elif extra:
            cause = f"it has a choice for a {extra.kind} that this compile lacks: {extra.layer}"
        else:
            return
        raise LowerdeckError(
            f"The choices file {self.path} does not fit this compile: {cause}.\n  A file fits only "
            f"the model, shapes, options and release that it was saved with. {_TUNE_AGAIN}"
        )


def _contents(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MOST_BYTES)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise LowerdeckError(f"Cannot read the choices file {path}: {cause}.") from error


def _parse_site(entry: Mapping[str, Any]) -> tuple[Site, str]:
    kind, layer, forms, form = (entry[key] for key in ("kind", "layer", "forms", "form"))
    if not isinstance(forms, list) or not all(isinstance(x, str) for x in (kind, layer, *forms)):
        raise TypeError("a site's kind, layer and forms must be text")
    if form not in forms:
        raise ValueError(f"the form {form!r} is not one of {', '.join(forms)}")
    return Site(kind, layer, {}, tuple(forms)), form


def check_writable(path: Path) -> None:
    """Raise an error if choices cannot be saved at a path, before any time is spent on them."""
    try:
        is_writable = not path.is_dir() and path.parent.is_dir() and os.access(path.parent, os.W_OK)
    except OSError:
        is_writable = False
    if not is_writable:
        raise LowerdeckError(
            f"Cannot write the choices file {path}. Name a file in a folder that exists and is "
            "writable."
        )
    if path.is_file() and (text := _contents(path)) and _MARK not in text:
        raise LowerdeckError(
            f"`save_choices` would replace {path}, which is not a choices file. Delete it, or "
            "choose another name."
        )


def write(path: Path, choices: Choices) -> None:
    """Save every choice of a compilation. If that fails, an existing file is kept."""
    sites = [
        {"kind": site.kind, "layer": site.layer, "forms": site.forms, "form": choice.form}
        for site, choice in choices.made.items()
    ]
    saved = {"format": _FORMAT, "version": _VERSION, "basis": choices.basis, "sites": sites}
    with replacing(path) as file:
        file.write(json.dumps(saved, indent=2).encode() + b"\n")
