"""ExecuTorch's Cadence flow, with its default int8 quantizer. Its files run only on a DSP."""

import contextlib
import io
import typing
from collections.abc import Sequence
from typing import Any

import torch
import typing_extensions
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

# The flow imports this name, which Python has only from 3.12 on.
vars(typing).setdefault("override", typing_extensions.override)

from executorch.backends.cadence.aot import compiler  # noqa: E402
from executorch.backends.cadence.aot.quantizer.quantizer import (  # noqa: E402
    CadenceDefaultQuantizer,
)

_QUANTIZER = CadenceDefaultQuantizer()


def export(model: nn.Module, inputs: tuple[Tensor, ...]) -> ExportedProgram:
    kept = _QUANTIZER.get_ops_to_preserve_from_decomposition()
    exported: ExportedProgram = compiler.trace(model, inputs, ops_to_keep=kept)
    return exported


def quantize(exported: ExportedProgram, calibration: Sequence[tuple[Tensor, ...]]) -> Any:
    """Return a PyTorch graph that simulates the quantized model."""
    observed = compiler.prepare_traced_pt2(exported, _QUANTIZER)
    for batch in calibration:
        observed(*batch)
    return compiler.convert_pt2(observed)


def lower(quantized: fx.GraphModule, inputs: tuple[Tensor, ...]) -> tuple[int, int]:
    """Compile a quantized graph, and return the kernel calls and arena bytes of its `.pte`."""
    exported = torch.export.export(quantized, inputs, strict=True)
    fused = compiler.apply_pre_edge_transform_passes(exported, _QUANTIZER)
    with contextlib.redirect_stdout(io.StringIO()):
        manager = compiler._lower_ep_to_cadence_gen_etrecord(fused)
    (plan,) = manager.executorch_program.execution_plan
    indices = (getattr(step.instr_args, "op_index", None) for step in plan.chains[0].instructions)
    names = [plan.operators[index].name for index in indices if index is not None]
    # Views, and the slices and joins that its memory planner makes free, cost nothing.
    calls = sum(not name.endswith(("_nop", "et_view")) for name in names)
    return calls, sum(plan.non_const_buffer_sizes)
