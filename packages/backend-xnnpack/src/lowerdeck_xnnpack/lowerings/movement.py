"""Lowerings of operators that move data. A size of 0 tells XNNPACK to infer it at run time."""

from lowerdeck.backend import lowering, support_rule, unit_steps
from lowerdeck.ir import Dim, Node, Value, ops, with_size
from lowerdeck_xnnpack import schema
from lowerdeck_xnnpack.emitter import GraphEmitter, as_float32
from lowerdeck_xnnpack.lowerings.chaining import GraphTensor
from lowerdeck_xnnpack.operators import take_rows
from lowerdeck_xnnpack.rules import float32, float32_or_int32


def _io_fields(out: GraphEmitter, node: Node) -> dict[str, int]:
    return {"input": out.id(node.inputs[0]), "output": out.id(node.output)}


@support_rule
def one_dynamic_size(node: Node) -> str | None:
    """The result has at most one dynamic size."""
    count = sum(not isinstance(size, int) for size in node.output.shape)
    return None if count <= 1 else f"it has {count}"


@lowering(ops.reshape, rules=[float32_or_int32, one_dynamic_size], exempt_from=[float32])
def reshape(out: GraphEmitter, node: Node) -> None:
    shape = [size if isinstance(size, int) else 0 for size in node.output.shape]
    out.node("reshape", None, rank=len(shape), shape=shape, **_io_fields(out, node))


@lowering(ops.transpose, rules=[float32_or_int32], exempt_from=[float32])
def transpose(out: GraphEmitter, node: Node) -> None:
    out.node(
        "transpose", None, rank=node.output.rank, order=node.attrs.order, **_io_fields(out, node)
    )


@support_rule
def static_or_whole(node: Node) -> str | None:
    """Along each axis the slice has a static start and size, or is the whole axis."""
    for axis, (whole, start, size) in enumerate(
        zip(node.inputs[0].shape, node.attrs.starts, node.attrs.sizes, strict=True)
    ):
        if not isinstance(start, int) or not (
            isinstance(size, int) or (start == 0 and size == whole)
        ):
            return f"along axis {axis} it depends on a dynamic size"
    return None


@lowering(ops.slice, rules=[unit_steps, static_or_whole])
def slice_(out: GraphEmitter, node: Node) -> None:
    sizes = [size if isinstance(size, int) else 0 for size in node.attrs.sizes]
    out.node(
        "slice",
        None,
        rank=len(sizes),
        offsets=node.attrs.starts,
        sizes=sizes,
        **_io_fields(out, node),
    )


@support_rule
def static_padding(node: Node) -> str | None:
    """The amounts of padding are static."""
    return (
        None
        if all(isinstance(side, int) for pair in node.attrs.padding for side in pair)
        else "one is dynamic"
    )


@lowering(ops.pad, rules=[static_padding])
def pad(out: GraphEmitter, node: Node) -> None:
    before, after = zip(*node.attrs.padding, strict=True)
    out.node(
        "pad",
        None,
        before=before,
        after=after,
        value=as_float32(node.attrs.value),
        **_io_fields(out, node),
    )


@lowering(ops.concat)
def concat(out: GraphEmitter, node: Node) -> None:
    axis = node.attrs.axis
    _join(out, [(out.id(part), part.shape[axis]) for part in node.inputs], axis, node.output)


@lowering(take_rows)
def slice_and_join(out: GraphEmitter, node: Node) -> None:
    x = GraphTensor.of(out, node.inputs[0])
    whole = tuple(size if isinstance(size, int) else 0 for size in x.type.shape)
    slices = {
        (start, count): x.unary(
            "slice",
            x.type.with_shape(with_size(x.type.shape, 1, count)),
            rank=3,
            offsets=(0, start, 0),
            sizes=with_size(whole, 1, count),
        )
        for start, count in dict.fromkeys(node.attrs.runs)
    }
    _join(out, [(slices[run].id, run[1]) for run in node.attrs.runs], 1, node.output)


def _join(out: GraphEmitter, parts: list[tuple[int, Dim]], axis: int, result: Value) -> None:
    """Concatenate tensors, given as ids and sizes along the axis, five at a time."""
    most = schema.MAX_CONCAT_INPUTS

    def join(ids: list[int], output: int) -> None:
        inputs = {f"input{number}": id for number, id in enumerate(ids, start=1)}
        out.node(f"concat{len(ids)}", None, axis=axis, **inputs, output=output)

    while len(parts) > most:
        groups, parts = [parts[start : start + most] for start in range(0, len(parts), most)], []
        for group in groups:
            if len(group) > 1:
                size = sum(size for _, size in group)
                joined = out.temporary(result.type.with_shape(with_size(result.shape, axis, size)))
                join([id for id, _ in group], joined)
                group = [(joined, size)]
            parts += group
    join([id for id, _ in parts], out.id(result))
