"""Reshapes the input of a reduction to an image, which XNNPACK's pools can reduce."""

from lowerdeck.ir import Builder, Node, Value, dims


def as_image(b: Builder, node: Node) -> Value:
    """Reshape a reduction's input to [kept, 1, reduced, kept].

    It is transposed only if the reduced axes are not adjacent.
    """
    (x,), axes = node.inputs, node.attrs.axes
    first, last = axes[0], axes[-1]
    between = [axis for axis in range(first, last) if axis not in axes]
    x = b.transpose(x, [*range(first), *between, *axes, *range(last + 1, x.rank)])
    start = last + 1 - len(axes)
    before, reduced, after = map(
        dims.product, (x.shape[:start], x.shape[start : last + 1], x.shape[last + 1 :])
    )
    return b.reshape(x, (before, 1, reduced, after))
