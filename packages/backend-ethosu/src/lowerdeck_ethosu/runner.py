"""Runs a `.pte`: its instructions on core's stepper, and its command streams on the simulator.

Both live in Lowerdeck's worker process, since Vela's weight decoder can end the process.
"""

from collections.abc import Sequence

import torch

from lowerdeck import LowerdeckError
from lowerdeck.ir import dtype_name
from lowerdeck.pte import DelegateData, stepping_runner
from lowerdeck_ethosu import blob
from lowerdeck_ethosu.simulator import Simulator

_INPUT_TYPES = (torch.bool, torch.int8, torch.uint8, torch.int16, torch.int32)
_UNRECORDED_FAST_SCRATCH = b"4194304"
"""ExecuTorch's own files leave this size to the firmware. No memory mode of Arm's needs more."""


def _as_stored(x: torch.Tensor) -> torch.Tensor:
    """The delegate copies a tensor's elements as they lie, whatever its layout."""
    return x.as_strided((x.numel(),), (1,))


class _Delegate:
    """Checks and copies what ExecuTorch's Ethos-U delegate does."""

    def __init__(self, data: DelegateData) -> None:
        self._blob = blob.read(data.payload, data.named_data)
        size = data.compile_specs.get(blob.FAST_SCRATCH_SPEC, _UNRECORDED_FAST_SCRATCH)
        if not size.isdigit():
            raise LowerdeckError(f"The compile spec `{blob.FAST_SCRATCH_SPEC}` is not a number.")
        self._simulator = Simulator(self._blob, int(size))

    def __call__(self, arguments: Sequence[torch.Tensor]) -> None:
        count, ends = len(self._blob.inputs), self._blob.outputs
        if len(arguments) != count + len(ends):
            raise LowerdeckError(
                f"It has {count} inputs and {len(ends)} outputs, and got {len(arguments)} tensors."
            )
        inputs, outputs = arguments[:count], arguments[count:]
        for index, x in enumerate(inputs):
            if x.dtype not in _INPUT_TYPES:
                raise LowerdeckError(
                    f"Its input {index} is {dtype_name(x.dtype)}, which it refuses."
                )
        for index, (end, y) in enumerate(zip(ends, outputs, strict=True)):
            if y.nbytes != end.size:
                raise LowerdeckError(f"Its output {index} has {end.size} bytes, not {y.nbytes}.")
        results = self._simulator.run([_as_stored(x).numpy() for x in inputs])
        for y, result in zip(outputs, results, strict=True):
            _as_stored(y).view(torch.uint8).copy_(torch.from_numpy(result))


RUNNER = stepping_runner("ethos-u-simulator", blob.DELEGATE_ID, _Delegate)
