"""Decides which of a model's inputs each array is for. An ambiguous match is an error."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Port, TensorType

Array = NDArray[Any]
Found = tuple[Path, Array]
Fits = Callable[[Array, TensorType], bool]


class Matcher:
    """Matches arrays to inputs: by name, else by position, else by shape and type."""

    def __init__(self, ports: Sequence[Port], fits: Fits) -> None:
        """Prepare to match arrays to `ports`. `fits` says whether an array could be an input's."""
        self._fits = fits
        self._types = {port.name: port.type for port in ports if port.type}
        self._fixed = {port.name: port.literal for port in ports if not port.type}
        self._numbered = {f"input_{i}": port.name for i, port in enumerate(ports) if port.type}

    def match(
        self, files: Sequence[tuple[Path, Mapping[str, Array]]], is_users_order: bool
    ) -> dict[str, list[Found]]:
        """Return each input's arrays. `is_users_order` is false if the files come from folders."""
        columns: dict[str, list[Found]] = {name: [] for name in self._types}
        loose: list[tuple[str, Found]] = []
        for path, arrays in files:
            self._refuse_other_literals(path, arrays)
            if keys := self._keys_of_whole_call(path, arrays):
                for name, key in keys.items():
                    columns[name].append((path, arrays[key]))
            else:
                loose += [(key, (path, array)) for key, array in arrays.items()]
        # The order of the arrays in an archive means nothing, unless they were saved unnamed.
        is_ordered = is_users_order and all(
            len(arrays) == 1 or all(map(_position, arrays)) for _, arrays in files
        )
        owners = self._owners(loose, is_ordered)
        if None in owners or not all(columns[name] or name in owners for name in self._types):
            raise LowerdeckError(
                f"The model takes {len(self._types)} tensors ({self._listed()}), but the files "
                f"hold {len(loose)} arrays that cannot be matched to them. Name each array, file "
                "or folder after its input."
            )
        for owner, (_, found) in zip(owners, loose, strict=True):
            columns[str(owner)].append(found)
        return columns

    def _refuse_other_literals(self, path: Path, arrays: Mapping[str, Array]) -> None:
        for name in self._fixed.keys() & arrays.keys():
            if any(item != self._fixed[name] for item in arrays[name].ravel().tolist()):
                raise LowerdeckError(
                    f"In {path}: The input `{name}` was fixed to {self._fixed[name]!r} at export, "
                    "and the file gives another value. To vary it, make it a tensor and export "
                    "again."
                )

    def _keys_of_whole_call(self, path: Path, arrays: Mapping[str, Array]) -> dict[str, str] | None:
        """Return each input's key, if a file holds all of the inputs. Other arrays are ignored."""
        # Export writes the names of arguments in lower case.
        by_spelling = {key.lower(): key for key in arrays} | {key: key for key in arrays}
        for names in (dict(zip(self._types, self._types, strict=True)), self._numbered):
            if names.keys() <= by_spelling.keys():
                return {name: by_spelling[key] for key, name in names.items()}
        keys = [key for key in arrays if key not in self._fixed]
        if len(keys) != len(self._types):
            return None
        named = self._named_once(keys)
        unnamed = [key for key in keys if key not in named.values()]
        open_names = [name for name in self._types if name not in named]
        if len(unnamed) <= 1 or all(map(_position, unnamed)):
            return named | dict(zip(open_names, sorted(unnamed, key=_position), strict=True))
        if fitted := self._by_elimination({key: arrays[key] for key in unnamed}, open_names):
            return named | fitted
        has_no_names = self._numbered.keys() == self._types.keys()
        raise LowerdeckError(
            f"In {path}: The arrays {', '.join(unnamed)} cannot be matched to the inputs "
            f"({self._listed()}): "
            + ("the compiled file keeps no names" if has_no_names else "their names differ")
            + ", and shapes and types do not decide it. Name each array after its input, or save "
            "them in order without names, as in `numpy.savez(path, first, second)`."
        )

    def _by_elimination(self, arrays: dict[str, Array], names: list[str]) -> dict[str, str] | None:
        """Return each input's key, if shapes and types allow only one assignment of the arrays."""
        keys: dict[str, str] = {}
        candidates = {
            key: {name for name in names if self._fits(array, self._types[name])}
            for key, array in arrays.items()
        }
        while candidates:
            key = min(candidates, key=lambda key: len(candidates[key] - keys.keys()))
            remaining = candidates.pop(key) - keys.keys()
            if len(remaining) != 1:
                return None
            keys[remaining.pop()] = key
        return keys

    def _owners(self, loose: Sequence[tuple[str, Found]], is_ordered: bool) -> list[str | None]:
        """Return the input, or None, for each array whose file does not hold a whole call."""
        labels = [f"{path.parent.name}/{key}" for key, (path, _) in loose]
        named = self._names_in(labels)
        owners = [
            name or self._only_fitting(array)
            for name, (_, (_, array)) in zip(named, loose, strict=True)
        ]
        if not is_ordered or len(loose) != len(self._types) or set(owners) == set(self._types):
            return owners
        certain = [name if named.count(name) == 1 else None for name in named]
        others = (name for name in self._types if name not in certain)
        return [name or next(others) for name in certain]

    def _only_fitting(self, array: Array) -> str | None:
        names = list(self._types)
        if len(names) > 1:
            names = [name for name in names if self._fits(array, self._types[name])]
        return names[0] if len(names) == 1 else None

    def _named_once(self, labels: Sequence[str]) -> dict[str, str]:
        """Return the label of each input that exactly one of the labels names."""
        named = self._names_in(labels)
        pairs = zip(named, labels, strict=True)
        return {name: label for name, label in pairs if name and named.count(name) == 1}

    def _names_in(self, labels: Sequence[str]) -> list[str | None]:
        """Return the input that each label names. If none names any, `input_0` and so on count."""
        named = [_mentioned(label, list(self._types)) for label in labels]
        numbered = [_mentioned(label, list(self._numbered)) for label in labels]
        return named if any(named) else [self._numbered.get(str(each)) for each in numbered]

    def _listed(self) -> str:
        return ", ".join(f"{name}: {type.with_ranges()}" for name, type in self._types.items())


def _position(key: str) -> int:
    """Return the position, from 1, of an array that `numpy.savez` saved unnamed, or else 0."""
    found = re.fullmatch(r"arr_([0-9]{1,9})", key)
    return int(found[1]) + 1 if found else 0


def _mentioned(label: str, names: Sequence[str]) -> str | None:
    """Return the name that occurs last as a word in a label such as `data/mask_003` or `mask/3`."""
    matches = [
        (found.end(), len(name), name)
        for name in names
        for found in re.finditer(rf"(?i)(?<![a-z]){re.escape(name)}{_word_end(name)}", label)
    ]
    return max(matches)[2] if matches else None


def _word_end(name: str) -> str:
    """Return a pattern for a name's end. `mask3` mentions `mask`; `input_10` is not `input_1`."""
    return "(?![a-z0-9])" if name[-1:].isdigit() else "(?![a-z])"
