"""ExecuTorch's flow to int8 TOSA, with its default quantizer settings."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from executorch.backends.arm.quantizer import TOSAQuantizer, get_symmetric_quantization_config
from executorch.backends.arm.tosa.compile_spec import TosaCompileSpec
from executorch.backends.arm.tosa.partitioner import TOSAPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch import Tensor, fx
from torch.export import ExportedProgram
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from tosa_tools import tosa_reference_model

_SPEC = TosaCompileSpec("TOSA-1.0+INT")


def quantize(
    exported: ExportedProgram, calibration: Sequence[tuple[Tensor, ...]], quantizer: Any = None
) -> Any:
    quantizer = quantizer or TOSAQuantizer(_SPEC)
    quantizer.set_global(get_symmetric_quantization_config())
    observed = prepare_pt2e(exported.module(check_guards=False), quantizer)
    for batch in calibration:
        observed(*batch)
    return convert_pt2e(observed)


def lower(quantized: fx.GraphModule, inputs: tuple[Tensor, ...], partitioner: Any = None) -> Any:
    return to_edge_transform_and_lower(
        torch.export.export(quantized, inputs),
        partitioner=[partitioner or TOSAPartitioner(_SPEC)],
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )


class _Interpreter(fx.Interpreter):
    """Runs each delegate's TOSA on the reference model, and the rest on PyTorch."""

    def __init__(self, module: fx.GraphModule, tosa_of: Callable[[bytes], bytes]) -> None:
        super().__init__(module)
        self._tosa_of = tosa_of

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not torch.ops.higher_order.executorch_call_delegate:
            return super().call_function(target, args, kwargs)
        delegate, *inputs = args
        arrays = [x.contiguous().numpy() for x in inputs]
        outputs, status = tosa_reference_model.run(self._tosa_of(delegate.processed_bytes), arrays)
        assert status == tosa_reference_model.GraphStatus.TOSA_VALID
        return list(map(torch.from_numpy, outputs))


def on_reference_model(
    lowered: Any, tosa_of: Callable[[bytes], bytes] = bytes
) -> Callable[..., Any]:
    """Return a function that runs the model. `tosa_of` maps a delegate's payload to its TOSA."""
    module = lowered.exported_program().module()
    return lambda *inputs: _Interpreter(module, tosa_of).run(*inputs, enable_io_processing=False)
