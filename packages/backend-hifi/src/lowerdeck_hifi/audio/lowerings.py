"""Lowerings of Fourier transforms and band sums to the kernels in `fourier.h`."""

import math

import torch

from lowerdeck.backend import lowering
from lowerdeck.c_folder import SCRATCH, Argument, Emitter, Scratch
from lowerdeck.ir import Node
from lowerdeck_hifi import rules
from lowerdeck_hifi.audio import fixed_point, operators, plan
from lowerdeck_hifi.kernels import NULL

_COMPLEX_BYTES = 8
_NOTE = "Our own C: a mixed-radix FFT, in one call for all rows."


def _is_float(node: Node) -> bool:
    return node.output.dtype.is_floating_point


def _kernel(name: str, node: Node) -> str:
    return f"ld_{name}_{'f32' if _is_float(node) else 'i16'}"


def _tables(out: Emitter, node: Node, length: int, is_real: bool) -> list[Argument]:
    """Return the arguments `radices`, `roots` and `scaling`."""
    scaling: Argument = NULL
    if not _is_float(node):
        scaling = out.constant(torch.tensor(node.attrs.scaling), "fft_scaling")
    elif log := vars(node.attrs).get("log"):
        scaling = out.constant(torch.tensor(log, dtype=torch.float32), "fft_scaling")
    radices = plan.radices(plan.complex_size(length, is_real))
    return [radices or NULL, out.constant(plan.roots(length, _is_float(node)), "roots"), scaling]


def _transform_bytes(length: int, is_real: bool) -> int:
    """Return the size of the two buffers between which a transform's stages move its data."""
    return 2 * (plan.complex_size(length, is_real) + 1) * _COMPLEX_BYTES


def _call_stft(out: Emitter, node: Node) -> None:
    (signals, window, *bands), attrs = node.inputs, node.attrs
    frames, start, hop, length, reflects = operators.Framing(*attrs.framing)
    taps, size = window.type.max_elements, _transform_bytes(length, is_real=True)
    fields = (*signals.type.max_shape, frames, start, hop, taps, length, int(reflects))
    gains = window.data
    assert gains is not None
    # An integer window allows for the doubling already.
    gains = gains / plan.doubling(length) if _is_float(node) else gains
    arguments: list[Argument] = [out.result(node), out.at(signals), fields]
    arguments += [out.constant(gains, "window")]
    arguments += [attrs.bins, *_tables(out, node, length, is_real=True), SCRATCH]
    if attrs.result != "complex":
        level_bytes = 4 if _is_float(node) else 8
        arguments += [size // level_bytes, int(attrs.result == "magnitude"), int(bool(attrs.log))]
        arguments += [node.output.type.max_shape[-1], *map(out.at, bands)]
        if not bands:
            one = 1 if _is_float(node) else 2**fixed_point.GAIN_BITS
            arguments += [out.constant(torch.tensor([one], dtype=window.dtype), "one"), NULL]
        size += attrs.bins * level_bytes
    function = _kernel("stft" if attrs.result == "complex" else "spectrogram", node)
    out.call(function, *arguments, scratch=Scratch(size), macs=operators.multiplications(node))


def _call_fft(out: Emitter, node: Node) -> None:
    attrs, rows = node.attrs, node.inputs[0].type.max_shape[0]
    arguments: list[Argument] = [out.result(node), *map(out.at, node.inputs)]
    arguments += [rows, attrs.length, attrs.gain]
    arguments += [] if attrs.to_real else [int(attrs.inverse)]
    arguments += [*_tables(out, node, attrs.length, attrs.to_real), SCRATCH]
    out.call(
        _kernel("irfft" if attrs.to_real else "fft", node),
        *arguments,
        scratch=Scratch(_transform_bytes(attrs.length, attrs.to_real)),
        macs=operators.multiplications(node),
    )


stft = lowering(operators.stft, rules=[rules.floats], note=_NOTE)(_call_stft)
integer_stft = lowering(operators.integer_stft, note=_NOTE)(_call_stft)
fft = lowering(operators.fft, rules=[rules.floats], note=_NOTE)(_call_fft)
integer_fft = lowering(operators.integer_fft, note=_NOTE)(_call_fft)


@lowering(operators.band_sums, rules=[rules.floats], note="Our own C.")
def band_sums(out: Emitter, node: Node) -> None:
    (x, weights, spans), bands = node.inputs, node.output.type.max_shape[-1]
    rows, bins = math.prod(x.type.max_shape[:-1]), x.type.max_shape[-1]
    out.call(
        "ld_band_sums_f32",
        *(out.result(node), out.at(x), rows, bins, bands, out.at(weights), out.at(spans)),
        macs=rows * weights.type.max_elements,
    )
