"""Choices between equal forms of a layer: what a rewrite offers, and which form the file gets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lowerdeck.ir import Node, Origin, Value


@dataclass(frozen=True)
class Site:
    """A place in a model that can be compiled in several forms, which all give the same result."""

    kind: str
    """What is being chosen, such as `convolution`."""
    layer: str
    """The operators, types and integer attributes at the site. It holds no weights or scales."""
    costs: Mapping[str, float] = field(compare=False)
    """The estimated time of each form, by name."""
    forms: tuple[str, ...]
    """The names of the forms. Sites of equal kind, layer and forms are equal, and get one form."""

    @cached_property
    def default(self) -> str:
        """The form with the lowest estimate, or the first of several such."""
        return min(self.forms, key=self.costs.__getitem__)

    def is_same_layer(self, other: "Site") -> bool:
        """Return whether another site differs from this one at most in its forms."""
        return (self.kind, self.layer) == (other.kind, other.layer)


@dataclass
class Choice:
    """The form that a site got, and the model's operators at the places where the site occurs."""

    form: str
    origins: list[Origin] = field(default_factory=list)


@dataclass
class Choices:
    """Answers the rewrites that offer several forms, and records the answers for the report."""

    decide: Callable[[Site, Sequence[Node]], str] = lambda site, nodes: site.default
    """Returns a site's form. A tuner replaces it, and may read the nodes only during the call."""
    made: dict[Site, Choice] = field(default_factory=dict)
    """The choice at each site so far, in the order in which the rewrites asked."""
    basis: str = ""
    """How the forms were chosen, as a phrase for the report. Empty if by their estimates."""

    def choose(self, kind: str, nodes: Sequence[Node], costs: Mapping[str, float]) -> str:
        """Return the name of the form that a rewrite should give `nodes`.

        Args:
            kind: What is being chosen, in a word or two.
            nodes: The nodes that the forms replace or affect, in running order. A tuner may copy
                them into a model of their own, to time each form there.
            costs: The estimated time of each form that is valid here, in any one unit. The first
                form leaves the nodes as they are. Only timing picks a form of infinite cost.
        """
        if len(costs) == 1:
            return next(iter(costs))
        site = Site(kind, "; ".join(map(_describe, nodes)), costs, tuple(costs))
        if site not in self.made:
            self.made[site] = Choice(self.decide(site, nodes))
        choice, origin = self.made[site], nodes[0].origin
        if all(origin.identity is not each.identity for each in choice.origins):
            choice.origins.append(origin)
        return choice.form


def _describe(node: Node) -> str:
    attrs = [f"{name}={each}" for name, each in vars(node.attrs).items() if _is_integral(each)]
    operands = ", ".join([*map(_type_of, node.inputs), *attrs])
    return f"{node.op.name}({operands})"


def _type_of(value: Value) -> str:
    return value.type.with_ranges()


def _is_integral(attribute: Any) -> bool:
    if isinstance(attribute, tuple):
        return all(map(_is_integral, attribute))
    return isinstance(attribute, int)
