"""The conformance kit fails when a target does not do what its test class expects."""

from dataclasses import replace

import pytest

from lowerdeck import UnsupportedError
from lowerdeck.backend import lowering, rank_at_most
from lowerdeck.hookspecs import hookimpl
from lowerdeck.ir import ops
from lowerdeck.passes import Pass
from lowerdeck.testing import Conformance, Refusal

NO_SINE = Refusal("toy has no `sin`", "sin")


@pytest.fixture
def kit(toy):
    """Return a function that builds a kit for the toy target, limited to `sin` and `tanh`."""

    def build(**attributes):
        operators = classmethod(lambda cls, scheme: ["sin", "tanh"])
        return type(
            "Kit", (Conformance,), {"target": "toy", "_operators": operators} | attributes
        )()

    return build


class RefusesEverything:
    """A plugin that refuses each model for a reason that no support rule states."""

    def refuse(self, compilation):
        raise UnsupportedError("It is too late in the day.")

    @hookimpl
    def edit_pipeline(self, pipeline):
        pipeline.insert_after("import", Pass("refuse", self.refuse))


def test_exact_lists_pass(kit, capsys):
    exact = kit(operators={"float32": "tanh"}, refusals=[NO_SINE])
    exact.test_operator("float32", "sin")
    exact.test_operator("float32", "tanh")
    exact.test_coverage("float32", capsys)
    exact.test_lists_name_only_what_is_tested()


@pytest.mark.parametrize(
    "refusals",
    [[], [replace(NO_SINE, reason="another reason")], [replace(NO_SINE, schemes="int8")]],
    ids=["unlisted", "another reason", "another scheme"],
)
def test_an_unexpected_refusal_fails(kit, refusals):
    with pytest.raises(AssertionError, match="does not list this refusal"):
        kit(refusals=refusals).test_operator("float32", "sin")


def test_a_refused_random_model_must_be_listed(kit):
    with pytest.raises(AssertionError, match="does not list this refusal"):
        kit(refusals=[]).test_random_graph("float32", "layers-0")
    kit(refusals=[Refusal("toy has no", "layers-0")]).test_random_graph("float32", "layers-0")


def test_a_refusal_that_no_longer_happens_fails(kit, toy):
    toy.lowerings.append(lowering(ops.sin)(print))
    with pytest.raises(AssertionError, match="no longer happens"):
        kit(refusals=[NO_SINE]).test_operator("float32", "sin")


@pytest.mark.parametrize(
    ("listed", "message"),
    [("sin tanh", r"no longer covers \['sin'\]"), ("", r"lacks \['tanh'\]")],
)
def test_coverage_is_held_to_the_list(kit, capsys, listed, message):
    with pytest.raises(AssertionError, match=message):
        kit(operators={"float32": listed}).test_coverage("float32", capsys)


def test_a_misspelt_name_fails(kit):
    with pytest.raises(AssertionError, match="sine"):
        kit(refusals=[replace(NO_SINE, names="sine")]).test_lists_name_only_what_is_tested()


def test_without_lists_a_missing_lowering_or_a_rule_explains_a_refusal(kit, toy):
    kit().test_operator("float32", "sin")
    toy.lowerings.append(lowering(ops.sin, rules=[rank_at_most(2)])(print))
    kit().test_operator("float32", "sin")


def test_without_lists_any_other_refusal_fails(kit, install):
    install(RefusesEverything())
    with pytest.raises(AssertionError, match="The support rules accept this case"):
        kit().test_operator("float32", "tanh")
    with pytest.raises(AssertionError, match="No support rule or missing lowering explains"):
        kit().test_random_graph("float32", "views-0")
