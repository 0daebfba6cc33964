"""The decomposition of a `fourier` node into an FFT of rows."""

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement, crop_or_pad, rewrite
from lowerdeck_hifi import rules
from lowerdeck_hifi.audio import operators
from lowerdeck_hifi.audio.framing import find_frames


def has_kernel(node: Node) -> bool:
    """Return whether the C kernels can take the types and the shapes of a node."""
    return not any(rule.check(node) for rule in (rules.floats, *rules.GENERAL))


def is_forward_from_real(node: Node) -> bool:
    return len(node.inputs) == 1 and not node.attrs.inverse and not node.attrs.to_real


def stft_of(b: Builder, node: Node, result: str, gain: float = 1.0) -> Value:
    """Return the `stft` of a `fourier` node's real signal, with any framing and window fused."""
    (x,), attrs = node.inputs, node.attrs
    frames = find_frames(b.swap_axes(x, attrs.axis, x.rank - 1))
    source, window = frames.source, frames.window * (attrs.scale * gain)
    signals = b.reshape(source, (frames.signals, source.type.max_elements // frames.signals))
    settings = {"framing": frames.framing, "bins": attrs.size, "result": result, "log": None}
    return b.apply(operators.stft, signals, Value.constant(window, "window"), **settings)


def from_rows(b: Builder, node: Node, rows: Value) -> Value:
    """Give [rows, bins] the shape and the order of axes of a `fourier` node's results."""
    shape, axis = list(node.output.shape), node.attrs.axis
    shape[axis], shape[-1] = shape[-1], shape[axis]
    return b.swap_axes(b.reshape(rows, shape), axis, len(shape) - 1)


@rewrite(ops.fourier)
def fourier_by_fft(b: Builder, node: Node) -> Replacement:
    """Compute a Fourier transform as an FFT. That of a real signal also does the padding, the
    framing and the window that come before it.
    """
    attrs, last = node.attrs, node.output.rank - 1
    if not has_kernel(node):
        return None
    if is_forward_from_real(node):
        both = stft_of(b, node, "complex")
    else:
        parts = [b.flatten(b.swap_axes(x, attrs.axis, last), 0, last) for x in node.inputs]
        if len(parts) == 1:
            parts.append(b.full(parts[0].shape, 0, parts[0].dtype))
        length = attrs.size if attrs.to_real else parts[0].type.max_shape[1]
        if attrs.to_real:
            parts = [crop_or_pad(b, part, 1, length // 2 + 1, 0) for part in parts]
            parts[1] = parts[1] if attrs.inverse else b.neg(parts[1])
        settings = {"inverse": attrs.inverse, "to_real": attrs.to_real, "gain": attrs.scale}
        both = b.apply(operators.fft, *parts, length=length, **settings)
        if attrs.to_real:
            return from_rows(b, node, both)
    halves = (b.narrow(b.select(both, 0, part), 1, 0, attrs.size) for part in (0, 1))
    return [from_rows(b, node, half) for half in halves]
