"""Measures how much of the noise in a model's outputs is due to each matrix's rounding.

A layer's error reaches the outputs through the Jacobian of all that follows it. The gradient of a
random projection of the outputs samples that Jacobian for every layer at once, so a call takes one
pass forwards and one backwards, however many layers there are.
"""

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from tqdm import tqdm

from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Graph, Quantization, State, Trait, Value, ops
from lowerdeck.ir.interpreter import recording_gradients
from lowerdeck.quantize.dynamic.calls import Call
from lowerdeck.quantize.dynamic.sharing import Matrix

_MOST_CALLS = 16
_ENOUGH_ROWS = 1024
_LEAST_SCORES = 64
"""An output this wide is measured without its rows' means, which a softmax would ignore."""
_NOISE_OF_ATTENTION_VALUES = 3.0
"""Errors in values reach attention's result whole, while a softmax damps those of its scores."""


def attention_value_weights(graphs: Iterable[Graph]) -> set[Value]:
    """Return the weights of the layers that compute an attention's values."""
    pending = [node.inputs[2] for graph in graphs for node in graph if node.op is ops.attention]
    seen, found = set(pending), set()
    while pending:
        node = pending.pop().producer
        if node and node.op is ops.linear:
            found.add(node.inputs[1])
        elif node and Trait.MOVEMENT in node.op.traits:
            pending += set(node.inputs) - seen
            seen.update(node.inputs)
    return found


def assumed_noise(matrix: Matrix, value_weights: Collection[Value]) -> float:
    """Return a matrix's noise relative to the others', for when none can be measured."""
    makes_values = any(layer.weight in value_weights for layer in matrix.layers)
    return _NOISE_OF_ATTENTION_VALUES if makes_values else 1.0


def noise_saved(
    wider: Mapping[Matrix, Quantization], calls: Sequence[Call]
) -> dict[Matrix, float] | None:
    """Return how much the outputs' squared relative error falls if each matrix takes a wider form.

    Return None if no gradient of the outputs reaches the layers.
    """
    saved = dict.fromkeys(wider, 0.0)
    state: dict[State, torch.Tensor] = {}
    generator, rows = torch.Generator().manual_seed(0), 0
    for call in tqdm(calls[:_MOST_CALLS], "Ranking layers", leave=False, disable=None):
        graphs = set(call.graph.all_graphs())
        layers = [(m, use.node) for m in wider for use in m.layers if use.graph in graphs]
        inputs, results = [x.inputs[0] for _, x in layers], [x.output for _, x in layers]
        seen, gradients = _trace(call, state, inputs, results, generator)
        for (matrix, _), x, gradient in zip(layers, inputs, gradients, strict=True):
            if gradient is not None and x in seen:
                saved[matrix] += _saving(matrix, wider[matrix], seen[x], gradient)
        rows += max((x.numel() // x.shape[-1] for x in seen.values()), default=0)
        if rows >= _ENOUGH_ROWS:
            break
    return saved if any(saved.values()) else None


def _trace(
    call: Call,
    state: dict[State, torch.Tensor],
    inputs: Sequence[Value],
    results: Sequence[Value],
    generator: torch.Generator,
) -> tuple[dict[Value, torch.Tensor], Sequence[torch.Tensor | None]]:
    """Run a call, and return the layers' inputs and the gradient at each layer's result.

    A layer in a loop is judged by its last step, and one that does not run has no gradient.
    """
    seen: dict[Value, torch.Tensor] = {}
    differentiated = set(results)

    def see(value: Value, tensor: torch.Tensor) -> None:
        seen[value] = tensor.requires_grad_() if value in differentiated else tensor

    gradients: dict[Value, torch.Tensor | None] = {}
    # Some operators cannot be differentiated. The batches themselves have run before.
    with recording_gradients(), contextlib.suppress(LowerdeckError, RuntimeError):
        outputs = [y for y in call.run(state, {*inputs, *results}, see) if y.requires_grad]
        probes = [_probe(y.detach(), generator) for y in outputs]
        if outputs and (at := {y: seen[y] for y in results if y in seen}):
            found = torch.autograd.grad(outputs, list(at.values()), probes, allow_unused=True)
            gradients = dict(zip(at, found, strict=True))
    state.update({held: tensor.detach() for held, tensor in state.items()})
    return {x: seen[x].detach() for x in inputs if x in seen}, list(map(gradients.get, results))


def _probe(output: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Return a random direction, scaled so that each output counts by its relative error."""
    is_finite = output.isfinite()
    probe, output = torch.randn(output.shape, generator=generator), output.where(is_finite, 0)
    if output.dim() and output.shape[-1] >= _LEAST_SCORES:
        probe, output = (each - each.mean(-1, keepdim=True) for each in (probe, output))
    return (probe * is_finite / (output.norm() or 1.0)).to(output.dtype)


def _saving(matrix: Matrix, wider: Quantization, x: torch.Tensor, gradient: torch.Tensor) -> float:
    rounded = matrix.rounded.real_data if matrix.rounded else None
    assert rounded is not None
    rows, weights = x.reshape(-1, x.shape[-1]), gradient.reshape(-1, len(matrix.data)).square()
    now = (rows @ (rounded - matrix.data).T).square()
    # The wider form's errors are spread evenly over one step, which saves a second product.
    then = rows.square().sum(1, keepdim=True) * wider.scales.square() / 12
    return float((weights * (now - then)).nan_to_num(0, 0, 0).sum())
