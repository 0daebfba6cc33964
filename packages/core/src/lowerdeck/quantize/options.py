"""`Quantize`, the user's options for quantization."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any, Literal, get_args

from lowerdeck.errors import LowerdeckError

RangeMethod = Literal["mse", "minmax", "percentile"]
IoType = Literal["float", "int8", "uint8", "int16"]


@dataclass(frozen=True)
class Quantize:
    """How to quantize a model: `ld.Quantize("int8", calibration=batches)`."""

    scheme: str
    """One of the target's schemes, such as `int8`, `int16x8`, `dynamic-int4` or `fp16`."""
    calibration: Iterable[Any] | None = field(default=None, repr=False)
    """Batches of typical inputs, each a tuple shaped as the examples are.

    A static scheme needs them. A dynamic scheme is more accurate with them.

    A model's state carries over from each batch to the next. With several methods, this is a
    dict of batches by method, and they run in the order of the methods.
    """
    _: KW_ONLY
    ranges: RangeMethod = "mse"
    """How activations' ranges are chosen: by least squared error, the extremes, or a percentile."""
    percentile: float = 99.99
    """With `ranges="percentile"`, the share of values below the top, and above the bottom."""
    precision: Mapping[str, str] = field(default_factory=dict)
    """Maps a module path, a pattern of paths or an operator to `float` or to another scheme.

    Where several keys match a layer, the last one counts.
    """
    io: IoType | None = None
    """The type of the file's inputs and outputs that are float in the model.

    By default they stay float wherever the target can convert.
    """
    snr_goal: float | None = None
    """The signal-to-noise ratio, in decibels, that every output is to reach.

    The fewest layers that achieve it are given a more precise scheme, or left in float.
    """
    check: bool = True
    """Whether the compile checks its result, and mends or refuses a broken one.

    With False, the model is quantized just as the other options say, however large its error.
    """

    def __post_init__(self) -> None:
        for name, allowed in (
            ("ranges", get_args(RangeMethod)),
            ("io", (None, *get_args(IoType))),
        ):
            if getattr(self, name) not in allowed:
                raise LowerdeckError(
                    f"`{name}` is one of {', '.join(filter(None, allowed))}, not "
                    f"{getattr(self, name)!r}."
                )
        if not (isinstance(self.percentile, Real) and 50 < float(self.percentile) <= 100):
            raise LowerdeckError(
                f"`percentile` is above 50 and at most 100, such as 99.9, not {self.percentile!r}."
            )
        goal = self.snr_goal
        if goal is not None and not (isinstance(goal, Real) and 0 < float(goal) < 140):
            raise LowerdeckError(f"`snr_goal` is in decibels, such as 30, not {goal!r}.")
        if not isinstance(self.precision, Mapping):
            raise LowerdeckError('`precision` maps layers to schemes: `{"head": "float"}`.')
