"""Lowerdeck's flow and ExecuTorch's to a quantized `.pte` for XNNPACK."""

import copy
import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

import lowerdeck as ld
from benchmarks.builds import Flow
from benchmarks.flows import EXECUTORCH, LOWERDECK
from models.inputs import InputMaker

Batches = Sequence[tuple[Tensor, ...]]

_CALIBRATION_BATCHES = 8


def calibration_batches(make_inputs: InputMaker) -> Batches:
    """Draw the same batches on each call, so that suites can share a peer's cached files."""
    torch.manual_seed(1)
    return [make_inputs() for _ in range(_CALIBRATION_BATCHES)]


def _write_with_lowerdeck(
    scheme: str, batches: Batches, exported: ExportedProgram, path: Path
) -> None:
    ld.compile(exported, target="xnnpack", quantize=ld.Quantize(scheme, batches)).save(path)


def _write_with_executorch(
    scheme: str, batches: Batches, exported: ExportedProgram, path: Path
) -> None:
    """Quantize with PT2E and per-channel weights, and then compile as for a float model."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    is_dynamic = scheme == "dynamic-int8"
    settings = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_dynamic)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(settings)
    if sum(not x.is_floating_point() for x in batches[0]) > 1:
        # This step makes the integer scalars of masks and positions float, and then crashes.
        quantizer.transform_for_annotation = _unchanged
    prepared = prepare_pt2e(copy.deepcopy(exported.module()), quantizer)
    with torch.no_grad():
        for batch in batches[:1] if is_dynamic else batches:
            prepared(*batch)
    EXECUTORCH.write(torch.export.export(convert_pt2e(prepared), batches[0]), path)


def _unchanged(model: fx.GraphModule) -> fx.GraphModule:
    return model


def quantized_flows(scheme: str, batches: Batches) -> tuple[Flow, Flow]:
    """Return Lowerdeck's flow and ExecuTorch's, which calibrate on the same batches."""
    ours, peer = (
        Flow(f"{plain.name}-{scheme}", ".pte", functools.partial(write, scheme, batches), plain)
        for plain, write in (
            (LOWERDECK, _write_with_lowerdeck),
            (EXECUTORCH, _write_with_executorch),
        )
    )
    return ours, peer
