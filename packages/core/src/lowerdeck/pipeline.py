"""The passes that every target shares, and their order."""

from collections.abc import Callable
from typing import Any

from lowerdeck import plugins
from lowerdeck.backend import Compilation, Target
from lowerdeck.backend.legalize import decompose, expand_transforms, legalize
from lowerdeck.backend.long_sums import split_sums
from lowerdeck.backend.rules import refuses_data_sizes
from lowerdeck.passes import Pass, Pipeline, simplify
from lowerdeck.passes.constants import constant_storages, own_constants
from lowerdeck.passes.data_sizes import bound_data_sizes, refuse_undefined_sizes
from lowerdeck.passes.static_selection import make_selections_static
from lowerdeck.quantize import Quantizer
from lowerdeck.quantize.half_models import restore_half_types, widen_half_model
from lowerdeck.report import refuse_unsupported

# For each value of `optimize`, the largest constant that folding may create from smaller ones.
FOLD_LIMIT_BYTES = {"speed": 4 << 20, "size": 0}


def prepare(
    target: Target,
    import_: Callable[[Compilation], None],
    quantizer: Quantizer | None,
    **settings: Any,
) -> tuple[Compilation, Pipeline[Compilation]]:
    """Return a new compilation, and its passes as the plugins have edited them."""
    compilation = Compilation(target, plugins.lowerings(target), **settings)
    serializer = plugins.find_serializer(target.in_format(compilation.options.get("format")))
    pipeline = Pipeline([*_shared_passes(import_, quantizer), *serializer.passes()])
    pipeline = compilation.pipeline = plugins.edit_pipeline(target, pipeline)
    # This raises if the target's own plugin failed in one of those hooks, and is now disabled.
    plugins.find_target(target.name)
    return compilation, pipeline


def _shared_passes(
    import_: Callable[[Compilation], None], quantizer: Quantizer | None
) -> list[Pass[Compilation]]:
    borrowed: set[int] = set()

    def import_in_float32(compilation: Compilation) -> None:
        import_(compilation)
        borrowed.update(constant_storages(compilation.module.graphs))
        expand_transforms(compilation)
        widen_half_model(compilation, is_quantized=quantizer is not None)
        for method in compilation.module.methods.values():
            bound_data_sizes(method)
            if refuses_data_sizes(compilation.target.rules):
                make_selections_static(method)

    def simplify_(compilation: Compilation) -> None:
        for method in compilation.module.methods.values():
            simplify(method.graph, FOLD_LIMIT_BYTES[compilation.optimize])

    def legalize_for_format(compilation: Compilation) -> None:
        compilation.target = compilation.target.in_format(compilation.options.get("format"))
        legalize(compilation)

    def check_support(compilation: Compilation) -> None:
        restore_half_types(compilation)
        refuse_unsupported(compilation)
        for method in compilation.module.methods.values():
            refuse_undefined_sizes(method.graph)

    def own_constants_(compilation: Compilation) -> None:
        own_constants(compilation.module.graphs, borrowed)

    return [
        Pass("import", import_in_float32),
        Pass("simplify", simplify_),
        Pass("split", quantizer.split if quantizer else _skip),
        Pass("decompose", decompose),
        Pass("tidy", simplify_),
        Pass("quantize", quantizer.quantize if quantizer else _skip),
        Pass("legalize", legalize_for_format),
        Pass("split-sums", split_sums),
        Pass("check-support", check_support),
        Pass("own-constants", own_constants_),
    ]


def _skip(compilation: Compilation) -> None:
    """Do nothing. Every pipeline has the same passes, so that plugins can place theirs by name."""
