"""`Dataset`, the data that `verify` compares a program on, and the metrics measured on it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from tqdm import tqdm

from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Port, dims
from lowerdeck.quantize.calibration.batches import checked_batch, copied
from lowerdeck.quantize.quality.classes import class_axis


@dataclass(frozen=True)
class Dataset:
    """Data to verify a program on: `program.verify(ld.Dataset(batches, labels))`."""

    batches: Iterable[Any] = field(repr=False)
    """Batches of inputs, as `Quantize` takes them. Each may end in its labels, as `(x, y)` does.

    A model's state carries over from each batch to the next.
    """
    labels: Any = field(default=None, repr=False)
    """The right answers: a tensor or an array for all samples, or one item for each batch."""
    _: KW_ONLY
    metric: Callable[[Any, Any], Any] | None = None
    """`metric(outputs, labels)` returns a number, or a dict of numbers by name.

    It is called once for PyTorch and once for the file, with the results of all batches joined
    along the first axis. Without labels, it gets PyTorch's results in their place.
    """

    def __post_init__(self) -> None:
        batches = self.batches
        if isinstance(batches, torch.Tensor | Mapping | str) or not isinstance(batches, Iterable):
            raise LowerdeckError(
                "A data set is a list of batches, each a tuple of inputs, not a "
                f"{type(batches).__name__}. For samples stacked in one tensor, give "
                "`samples.split(1)`."
            )
        if self.labels is not None and not isinstance(self.labels, Iterable):
            raise LowerdeckError(
                f"`labels` is a tensor, or a list with an item for each batch, not {self.labels!r}."
            )
        if self.metric is not None and not callable(self.metric):
            raise LowerdeckError(
                f"`metric` is a function of the outputs and the labels, not {self.metric!r}."
            )


@dataclass(frozen=True)
class Metric:
    """One measure of the task, for PyTorch and for the compiled file."""

    name: str
    pytorch: float
    compiled: float


@dataclass(frozen=True)
class Batch:
    """The inputs of one call."""

    inputs: list[Any]
    samples: int = 0
    size: int = 0
    """For a short batch of `samples` samples, the size that it was filled up to."""

    def without_filling(self, result: Any) -> Any:
        """Return a result without the rows that only fill up a short batch."""
        is_filled = self.size and isinstance(result, torch.Tensor) and result.dim()
        return result[: self.samples] if is_filled and len(result) == self.size else result


class Evaluation:
    """One pass over a data set, which collects what its metrics need."""

    def __init__(self, data: Dataset, ports: Sequence[Port], structure: pytree.TreeSpec) -> None:
        """Prepare a pass for a method with these input ports and this structure of results."""
        self._data, self._ports, self._structure = data, ports, structure
        self._own_labels: list[Any] = []
        self._results: tuple[list[list[Any]], list[list[Any]]] = [], []
        self._labels = data.labels
        if data.labels is not None:
            is_whole = isinstance(data.labels, torch.Tensor | np.ndarray)
            self._labels = _as_tensor(data.labels) if is_whole else _joined(list(data.labels))
        self.calls = 0
        self.first_inputs: list[Any] = []

    def batches(self) -> Iterator[Batch]:
        """Yield each checked batch, with a progress bar on a terminal."""
        for given in tqdm(self._data.batches, "Verifying", leave=False, disable=None):
            self.calls += 1
            try:
                batch = _filled(self._ports, self._without_label(given))
            except LowerdeckError as error:
                raise LowerdeckError(
                    f"Batch {self.calls} of the data set cannot be used. {error}"
                ) from error
            self.first_inputs = self.first_inputs or copied(batch.inputs)
            yield batch
        if not self.calls:
            raise LowerdeckError(
                "The data set is empty. Give some batches; a generator is used up after one pass."
            )

    def _without_label(self, batch: Any) -> Any:
        """Return a batch's inputs, and keep its labels if it has any."""
        names = [port.name for port in self._ports if port.type]
        if isinstance(batch, Mapping) and "labels" in batch and "labels" not in names:
            self._own_labels.append(batch["labels"])
            return {key: item for key, item in batch.items() if key != "labels"}
        if not isinstance(batch, tuple | list) or len(batch) < 2:
            return batch
        leaves = pytree.tree_leaves(batch)
        # A batch may give or leave out the inputs that were fixed at export.
        is_whole = len(leaves) == len(self._ports) and all(
            bool(port.type) == isinstance(x, torch.Tensor)
            for port, x in zip(self._ports, leaves, strict=True)
        )
        if is_whole or len(pytree.tree_leaves(batch[:-1])) not in (len(names), len(self._ports)):
            return batch
        self._own_labels.append(batch[-1])
        return batch[0] if len(batch) == 2 else batch[:-1]

    def add(self, actual: list[Any], expected: list[Any]) -> None:
        """Keep what the metrics need of one call's results."""
        for kept, results in zip(self._results, (expected, actual), strict=True):
            if self._data.metric:
                kept.append(results)
            elif self._labels is not None or self._own_labels:
                labels = self._own_labels[0] if self._labels is None else self._labels
                kept.append([_prediction(results, _as_tensor(labels))])

    def metrics(self) -> list[Metric]:
        """Return the user's metric, or with labels alone, the accuracy or the mean error."""
        labels = self._labels
        if labels is None and self._own_labels:
            labels = _joined(self._own_labels)
        if not self._results[0]:
            return []
        if not (metric := self._data.metric):
            scores = [_default_metric([x for (x,) in side], labels) for side in self._results]
        else:
            outputs = [
                pytree.tree_unflatten(map(_joined, zip(*side, strict=True)), self._structure)
                for side in self._results
            ]
            scores = [_call(metric, x, outputs[0] if labels is None else labels) for x in outputs]
        if scores[0].keys() != scores[1].keys():
            raise LowerdeckError("The metric must return the same names each time it is called.")
        return [Metric(name, value, scores[1][name]) for name, value in scores[0].items()]


def _filled(ports: Sequence[Port], batch: Any) -> Batch:
    """Check a batch, after repeating its samples if it has too few, as a last batch may."""
    try:
        return Batch(checked_batch(ports, batch))
    except LowerdeckError:
        types = [port.type for port in ports if port.type and port.type.rank]
        tensors = [x for x in pytree.tree_leaves(batch) if isinstance(x, torch.Tensor) and x.dim()]
        if not types or not tensors:
            raise
        size, samples = dims.lower(types[0].shape[0]), len(tensors[0])
        if not 0 < samples < size or types[0].rank < 2:
            raise

    def fill(x: torch.Tensor) -> torch.Tensor:
        return x[torch.arange(size) % samples] if x.dim() and len(x) == samples else x

    return Batch(
        checked_batch(ports, pytree.tree_map_only(torch.Tensor, fill, batch)), samples, size
    )


def _as_tensor(item: Any) -> Any:
    """Return numbers as a tensor, and anything else as it is."""
    if isinstance(item, np.ndarray | np.generic | int | float | list):
        try:
            array = np.asarray(item)
        except ValueError:
            return item
        if array.dtype.kind in "biuf":
            wide = {"b": bool, "f": np.float32}.get(array.dtype.kind, np.int64)
            return torch.from_numpy(array.astype(wide))
    return item


def _joined(items: Sequence[Any]) -> Any:
    """Join the batches' tensors along the first axis. Anything that cannot be joined is a list."""
    tensors = list(map(_as_tensor, items))
    if (
        all(isinstance(x, torch.Tensor) for x in tensors)
        and len({x.shape[1:] for x in tensors}) == 1
    ):
        return torch.cat(list(map(torch.atleast_1d, tensors)))
    return list(items)


def _prediction(results: Sequence[Any], labels: Any) -> torch.Tensor:
    """Return what a call's first output predicts: its top classes, if the labels are classes."""
    output = next((x for x in results if isinstance(x, torch.Tensor)), None)
    if isinstance(labels, list) and labels:
        labels = labels[0]
    if output is None or not isinstance(labels, torch.Tensor):
        raise LowerdeckError(
            "Without a `metric`, the labels must be numbers to compare with the first output. "
            "Give a `metric` that reads these labels."
        )
    if labels.is_floating_point() or not output.is_floating_point():
        return output.flatten()
    if (axis := class_axis(output.shape)) is None:
        raise LowerdeckError(
            f"The labels are integers, but the first output, of shape {list(output.shape)}, has "
            "no axis of classes. Give float labels for a regression, or a `metric`."
        )
    return output.argmax(axis).flatten()


def _default_metric(predictions: Sequence[torch.Tensor], labels: Any) -> dict[str, float]:
    found = torch.cat(list(predictions))
    wanted = torch.cat([x.flatten() for x in labels]) if isinstance(labels, list) else labels
    if wanted.numel() != len(found):
        raise LowerdeckError(
            f"The data set has {wanted.numel()} labels, but the first output makes {len(found)} "
            "predictions. Give an integer for each class that it picks, a float for each number "
            "that it estimates, or a `metric`."
        )
    if found.is_floating_point():
        return {"mean absolute error": float((found.double() - wanted.flatten()).abs().mean())}
    return {"top-1 accuracy": float((found == wanted.flatten()).double().mean())}


def _call(metric: Callable[[Any, Any], Any], outputs: Any, labels: Any) -> dict[str, float]:
    name = getattr(metric, "__name__", type(metric).__name__).replace("<lambda>", "metric")
    try:
        found = metric(outputs, labels)
    except Exception as error:
        raise LowerdeckError(
            f"The metric fails ({type(error).__name__}: {error}). It is called as "
            "`metric(outputs, labels)`, with all batches joined along the first axis."
        ) from error
    try:
        named = found if isinstance(found, Mapping) else {name: found}
        return {str(key): float(value) for key, value in named.items()}
    except (TypeError, ValueError, RuntimeError):
        raise LowerdeckError(
            "The metric must return one number, or a dict of numbers by name, but it returned a "
            f"{type(found).__name__}. Take the mean over the samples."
        ) from None
