"""Compiles a model, or the few nodes of one site, with given forms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from lowerdeck.backend import Artifact, Choices, Compilation, Site
from lowerdeck.ir import Graph, Method, Module, Node, Port, Value, copy_module, copy_nodes
from lowerdeck.passes import Pipeline
from lowerdeck_xnnpack.tuning.calls import Call, calls_of

Forms = Mapping[Site, str]
"""The form of each site. A site that is not listed gets its default."""


@dataclass(frozen=True)
class Variant:
    """The file of a model with some forms, and all the choices that its passes made."""

    artifact: Artifact
    choices: Choices
    calls: Sequence[Call]
    """The calls on which to time the file."""
    seconds: float
    """The time that compiling took."""


@dataclass(frozen=True)
class Excerpt:
    """What is known of a site from the nodes at its first occurrence."""

    module: Module | None
    """A model of only those nodes, or None if they have dynamic shapes."""
    arithmetic: int


class Variants:
    """Runs the remaining passes of a compilation on copies of its module, which stays as it is."""

    def __init__(self, compilation: Compilation, passes: Pipeline[Compilation]) -> None:
        self._compilation, self._passes = compilation, passes
        self.excerpts: dict[Site, Excerpt] = {}
        """An excerpt for each site that any variant has had."""

    def of_model(self, forms: Forms) -> Variant:
        """Compile the whole model."""

        def decide(site: Site, nodes: Sequence[Node]) -> str:
            if site not in self.excerpts:
                self.excerpts[site] = Excerpt(_module_of(nodes), sum(n.arithmetic for n in nodes))
            return forms.get(site, site.default)

        return self._compile(self._compilation, self._compilation.module, decide)

    def of_excerpt(self, site: Site, form: str) -> Variant | None:
        """Compile a site's excerpt in a form. Return None if it is not offered without the rest."""
        if not (module := self.excerpts[site].module):
            return None

        def decide(asked: Site, nodes: Sequence[Node]) -> str:
            is_wanted = asked.is_same_layer(site) and form in asked.forms
            return form if is_wanted else asked.default

        # Whether a form is safe was settled in the whole model, where the inputs are known.
        options = {**self._compilation.options, "assume_finite": True}
        alone = replace(
            self._compilation,
            options=options,
            constant_methods={},
            examples_by_method={},
            strict=False,
        )
        variant = self._compile(alone, module, decide)
        made = variant.choices.made.items()
        has_form = any(each.is_same_layer(site) and choice.form == form for each, choice in made)
        return variant if has_form else None

    def _compile(
        self, like: Compilation, module: Module, decide: Callable[[Site, Sequence[Node]], str]
    ) -> Variant:
        copy = replace(like, module=copy_module(module), kernels_of={}, choices=Choices(decide))
        seconds = sum(self._passes.run(copy).values())
        assert copy.artifact
        # The passes may change the types of the inputs, so only the result's will do.
        calls = calls_of(copy.module, copy.examples_by_method)
        return Variant(copy.artifact, copy.choices, calls, seconds)


def _module_of(nodes: Sequence[Node]) -> Module | None:
    """Return a model of some nodes, which takes what they read and returns what others read."""
    members, results = set(nodes), dict.fromkeys(y for node in nodes for y in node.outputs)
    operands = dict.fromkeys(x for node in nodes for x in node.inputs)
    if not all(value.type.is_static for value in (*operands, *results)):
        return None
    copies = {x: Value(x.type) for x in operands if x not in results and not x.is_constant}
    graph = Graph(copies.values())
    copy_nodes(nodes, graph, copies)
    graph.set_results(copies[y] for y in results if y.users.keys() - members)
    inputs, outputs = (
        [Port(f"{side}{index}", value.type) for index, value in enumerate(values)]
        for side, values in (("input", graph.inputs), ("output", graph.outputs))
    )
    return Module({"forward": Method(graph, inputs, outputs)})
