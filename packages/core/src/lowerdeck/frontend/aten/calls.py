"""Imports one operator call: by a converter, else by torch's decomposition, else as it is."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.fx.node import map_aggregate

from lowerdeck.errors import InvalidGraphError, UnsupportedError
from lowerdeck.frontend.aliasing import Tensor, View, reshaped
from lowerdeck.frontend.aten import schemas
from lowerdeck.frontend.aten.as_strided import strided_view
from lowerdeck.frontend.aten.half_precision import build_rounding_once
from lowerdeck.frontend.aten.precision import precision_of
from lowerdeck.frontend.aten.registry import CallBuilder, Converter, Declined
from lowerdeck.frontend.aten.torch_decompositions import find_decomposition, run_on_fakes
from lowerdeck.frontend.symbolic.assertions import import_assertion, is_assertion
from lowerdeck.frontend.symbolic.scalars import Scalar, fake_of, value_of
from lowerdeck.frontend.symbolic.sizes import SizeReader
from lowerdeck.ir import Builder, Graph, Origin, Precision, Value
from lowerdeck.ir.checker import types_agree

Arguments = dict[str, Any]
"""A call's arguments by name. Tensors are `Tensor`s, and symbolic numbers are `Scalar`s."""

_NO_EFFECT = ("aten::_assert_tensor_metadata", "profiler::")
"""Operators to skip. Export has already checked the types and strides that the first asserts."""


def _tensors(result: Any) -> list[torch.Tensor]:
    items = result if isinstance(result, list | tuple) else [result]
    return [item for item in items if isinstance(item, torch.Tensor)]


def _fresh(values: Sequence[Value], fake: Any) -> Tensor | list[Tensor]:
    """Wrap values as tensors that own their memory, one for each tensor in `fake`."""
    results = [Tensor(value, each) for value, each in zip(values, _tensors(fake), strict=True)]
    return results[0] if isinstance(fake, torch.Tensor) else results


def _as_values(b: CallBuilder, arguments: Arguments) -> Any:
    return map_aggregate(arguments, lambda item: value_of(b, item))


class CallImporter:
    """Imports the operator calls of one graph. `has_writes` says whether any call is in place."""

    def __init__(
        self,
        graph: Graph,
        sizes: SizeReader,
        fake_mode: FakeTensorMode,
        converters: Mapping[str, Converter],
        has_writes: bool,
    ) -> None:
        self._graph, self._sizes, self._fake_mode = graph, sizes, fake_mode
        self._converters, self._has_writes = converters, has_writes

    def into(self, graph: Graph) -> "CallImporter":
        """Return an importer like this one, for the calls of a nested graph."""
        nested = copy.copy(self)
        nested._graph = graph
        return nested

    def call(
        self,
        op: OpOverload,
        arguments: Arguments,
        fake: Any,
        origin: Origin,
        precision: Precision = Precision.DEFAULT,
    ) -> Any:
        """Import a call, and return a `Tensor`, a list of them, or None.

        `fake` is the call's result on fake tensors, which gives the types and strides.
        """
        if op._schema.name.startswith(_NO_EFFECT):
            return None
        if is_assertion(op):
            return import_assertion(Builder(self._graph, origin=origin), op, arguments)
        b = CallBuilder(self._graph, origin, [self._sizes.type_of(item) for item in _tensors(fake)])
        b.precision = precision | precision_of(op)
        self._sizes.from_data.define_offered(b, (type.shape for type in b.results))
        return self.with_exported_sizes(b, self._import(b, op, arguments, fake), fake)

    def _import(self, b: CallBuilder, op: OpOverload, arguments: Arguments, fake: Any) -> Any:
        if schemas.written_arguments(op):
            return self._write(b, op, arguments, fake)
        if op._schema.name == "aten::as_strided":
            source = arguments["self"]
            return source.root.viewed(
                b, strided_view(source.root.fake, fake, self._sizes, b.origin), fake
            )
        if converter := self._find_converter(op):
            try:
                return self._convert(b, converter, op, arguments, fake)
            except Declined:
                pass
        result = self._decompose(b, op, arguments)
        if result is NotImplemented:
            return self._keep(b, op, arguments, fake)
        if op._can_decompose() or schemas.returns_view(op):
            return result
        # PyTorch's kernel returns new memory with its own strides, even where the decomposition
        # returns a view.
        parts = [result] if isinstance(result, Tensor) else [part for part in result if part]
        return _fresh([part.read(b) for part in parts], fake)

    def with_exported_sizes(self, b: Builder, imported: Any, fake: Any) -> Any:
        """Give a call's results the shapes that export gave them, where those depend on data."""
        if isinstance(imported, Tensor) and isinstance(fake, torch.Tensor):
            computed, exported = imported.read(b).type, self._sizes.type_of(fake)
            is_from_data = computed.depends_on_data or exported.depends_on_data
            if is_from_data and computed.shape != exported.shape:
                self._sizes.from_data.reconcile(b, computed.shape, exported.shape)
                return imported.viewed(b, reshaped(exported.shape), imported.fake)
        are_lists = isinstance(imported, list | tuple) and isinstance(fake, list | tuple)
        if are_lists and len(imported) == len(fake):
            return [self.with_exported_sizes(b, *pair) for pair in zip(imported, fake, strict=True)]
        return imported

    def _find_converter(self, op: OpOverload) -> Converter | None:
        name = schemas.name_as_view(op)
        return self._converters.get(f"{name}.{op._overloadname}") or self._converters.get(name)

    def _write(self, b: CallBuilder, op: OpOverload, arguments: Arguments, fake: Any) -> Any:
        """Import an in-place or `out=` call as its functional variant and a write."""
        targets = [arguments[name] for name in schemas.written_arguments(op)]
        functional = schemas.functional_variant(op)
        if functional is None or not all(isinstance(target, Tensor) for target in targets):
            result = self._decompose(b, op, arguments)
            if result is NotImplemented:
                raise UnsupportedError(
                    f"{op} writes to its arguments, and has no variant that returns the result.\n"
                    f"  {b.origin}\n  Use an operator that returns a new tensor."
                )
            return result
        operands = [arguments[a.name] for a in op._schema.arguments if not a.is_out]
        functional_arguments = schemas.bind(functional, operands, {})
        # `float16 += float32` computes in float32, and `out=` may have any type and shape.
        dtypes = {item.fake.dtype for item in (*operands, *targets) if isinstance(item, Tensor)}
        if len(dtypes) > 1 or len(operands) < len(arguments):
            fake = self._run_fake(functional, functional_arguments)
        results = self.call(functional, functional_arguments, fake, b.origin, b.precision)
        for target, result in zip(targets, results if len(targets) > 1 else [results], strict=True):
            target.write(b, b.cast(result.read(b), target.fake.dtype))
        return targets if len(targets) > 1 else targets[0]

    def _convert(
        self, b: CallBuilder, converter: Converter, op: OpOverload, arguments: Arguments, fake: Any
    ) -> Any:
        """Import a call by its converter, and check the types of the results."""
        args, kwargs = schemas.split(op, _as_values(b, arguments))
        converted = build_rounding_once(b, op, converter.convert, *args, **kwargs)
        is_single = isinstance(converted, Value | View)
        items = [converted] if is_single else list(converted)
        # For some operators with several results, export records only one fake. The `getitem` node
        # of each result later supplies the right one.
        fakes = _tensors(fake)
        is_typed = len(fakes) == len(items)
        fakes = fakes if is_typed else fakes[:1] * len(items)
        source: Any = next(iter(arguments.values()), None)
        if converter.is_view and self._aliases(converter, op, arguments, source):
            results = [
                source.viewed(b, view, each) for view, each in zip(items, fakes, strict=True)
            ]
        else:
            values = [item.read(b, args[0]) if converter.is_view else item for item in items]
            results = [Tensor(value, each) for value, each in zip(values, fakes, strict=True)]
        for result, expected in zip(results, b.results if is_typed else (), strict=False):
            if not types_agree(result.read(b).type, expected):
                actual = result.read(b).type
                raise InvalidGraphError(
                    f"{op} was imported as {actual}, not {expected}, at {b.origin}"
                )
        return results[0] if is_single else results

    def _aliases(
        self, converter: Converter, op: OpOverload, arguments: Arguments, source: Any
    ) -> bool:
        """Return whether the result of a view operator shares the memory of `source`."""
        if torch.Tag.view_copy in op.tags or not isinstance(source, Tensor):
            return False
        if not (converter.may_copy and self._has_writes):
            return True
        # The fakes of a program loaded from a file share no storage, so the call is run again.
        return self._run_fake(op, arguments).untyped_storage() is source.fake.untyped_storage()

    def _run_fake(self, op: OpOverload, arguments: Arguments) -> Any:
        args, kwargs = schemas.split(op, map_aggregate(arguments, fake_of))
        return run_on_fakes(lambda: op(*args, **kwargs), self._fake_mode)

    def _decompose(self, b: CallBuilder, op: OpOverload, arguments: Arguments) -> Any:
        """Import each call that torch's decomposition of `op` makes, or return NotImplemented."""
        decomposition = find_decomposition(op)
        if decomposition is None:
            return NotImplemented
        # The key is the `id` of a fake, which its `Tensor` or `Scalar` keeps alive.
        known: dict[int, Tensor | Scalar] = {}

        def remember(argument: Any) -> Any:
            if isinstance(argument, Tensor | Scalar):
                known[id(argument.fake)] = argument
            return fake_of(argument)

        def recall(argument: Any) -> Any:
            if id(argument) in known:
                return known[id(argument)]
            if isinstance(argument, torch.Tensor):
                return Tensor(Value.constant(argument), argument)
            return Scalar.of(argument, self._sizes, b.origin)

        def observe(
            inner: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], fake: Any
        ) -> None:
            if not _tensors(fake) and not is_assertion(inner):
                return
            bound = schemas.bind(inner, *map_aggregate((args, kwargs), recall))
            result = self.call(inner, bound, fake, b.origin, b.precision)
            results = result if isinstance(result, list | tuple) else [result] if result else []
            for item, item_fake in zip(results, _tensors(fake), strict=True):
                known[id(item_fake)] = item if item.fake is item_fake else item.alias(item_fake)

        fakes = map_aggregate(arguments, remember)
        # Some decompositions edit their list arguments, and those of an FX graph are immutable.
        thawed = {name: list(x) if isinstance(x, list) else x for name, x in fakes.items()}
        args, kwargs = schemas.split(op, thawed)
        outer_has_writes, self._has_writes = self._has_writes, True
        try:
            result = run_on_fakes(lambda: decomposition(*args, **kwargs), self._fake_mode, observe)
        except GuardOnDataDependentSymNode:
            return NotImplemented
        finally:
            self._has_writes = outer_has_writes
        return result if result is NotImplemented else map_aggregate(result, recall)

    def _keep(self, b: CallBuilder, op: OpOverload, arguments: Arguments, fake: Any) -> Any:
        """Import a call as an `aten` node, which a runtime's own kernel may run."""
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise UnsupportedError(
                f"{op} draws random numbers, which a compiled model cannot repeat.\n  {b.origin}\n"
                "  Call `model.eval()` if that turns it off, or pass the noise in as an input."
            )
        if schemas.returns_view(op) and self._has_writes:
            raise UnsupportedError(
                f"{op} is a view, and Lowerdeck cannot track in-place writes through it.\n"
                f"  {b.origin}\n  Replace the model's in-place operators by out-of-place ones."
            )
        operands = _as_values(b, arguments).values()
        return _fresh(build_rounding_once(b, op, CallBuilder.keep, op, *operands), fake)
