"""Runs a `.pte`: its instructions on the `Stepper`, and its command streams on the simulator.

Both run in Lowerdeck's worker process, since Vela's weight decoder can crash.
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
"""The size of the fast scratch memory for ExecuTorch's own files, which leave it to the firmware.
None of Arm's memory modes needs more.
"""


def _in_memory_order(x: torch.Tensor) -> torch.Tensor:
    """Flatten a tensor in memory order, since the delegate copies bytes and ignores strides."""
    return x.as_strided((x.numel(),), (1,))


class _Delegate:
    """Makes the same checks and copies as ExecuTorch's Ethos-U delegate, around the simulator."""

    def __init__(self, data: DelegateData) -> None:
        self._blob = blob.read(data.payload, data.named_data)
        size = data.compile_specs.get(blob.FAST_SCRATCH_SPEC, _UNRECORDED_FAST_SCRATCH)
        if not size.isdigit():
            raise LowerdeckError(f"The compile spec `{blob.FAST_SCRATCH_SPEC}` is not a number.")
        self._simulator = Simulator(self._blob, int(size))

    def __call__(self, arguments: Sequence[torch.Tensor]) -> None:
        count, planned = len(self._blob.inputs), self._blob.outputs
        if len(arguments) != count + len(planned):
            raise LowerdeckError(
                f"The delegate has {count} inputs and {len(planned)} outputs, and got "
                f"{len(arguments)} tensors."
            )
        inputs, outputs = arguments[:count], arguments[count:]
        for index, x in enumerate(inputs):
            if x.dtype not in _INPUT_TYPES:
                raise LowerdeckError(
                    f"The delegate's input {index} cannot be {dtype_name(x.dtype)}."
                )
        for index, (output, y) in enumerate(zip(planned, outputs, strict=True)):
            if y.nbytes != output.size:
                raise LowerdeckError(
                    f"The delegate's output {index} has {output.size} bytes, not {y.nbytes}."
                )
        results = self._simulator.run([_in_memory_order(x).numpy() for x in inputs])
        for y, result in zip(outputs, results, strict=True):
            _in_memory_order(y).view(torch.uint8).copy_(torch.from_numpy(result))


RUNNER = stepping_runner("ethos-u-simulator", blob.DELEGATE_ID, _Delegate)
