"""Makes loops cheaper on Micro, whose WHILE copies all of its operands in every step."""

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement, rewrite


@rewrite(ops.scan)
def project_rows_in_loop(b: Builder, node: Node) -> Replacement:
    """Move a linear layer that widens a sequence into the loop, which then gets the narrow one."""
    attrs, operands = node.attrs, list(node.inputs)
    for position in range(attrs.carried, attrs.carried + attrs.sequences):
        layer = operands[position].made_by(ops.linear)
        if not layer or layer.output.only_user is not node or operands.count(layer.output) > 1:
            continue
        x, weight, bias = layer.inputs
        is_widening = x.rank > 1 and x.type.max_elements < layer.output.type.max_elements
        if not is_widening or weight.data is None or bias.data is None:
            continue
        body, row = attrs.body, Value(x.type.with_shape(x.shape[1:]))
        inside = Builder.at(body, layer, before=next(iter(body), body.end))
        parameters = Value.constant(weight.data, weight.name), Value.constant(bias.data, bias.name)
        body.replace_uses(body.inputs[position], inside.linear(row, *parameters))
        body.inputs[position], operands[position] = row, x
        return b.emit(ops.scan, operands, **vars(attrs))
    return None
