"""The refusals that a conformance test expects of a target."""

from collections.abc import Sequence
from dataclasses import dataclass

from lowerdeck.backend import LoweringTable
from lowerdeck.errors import UnsupportedError


@dataclass(frozen=True)
class Refusal:
    """A reason for which a target refuses some of the conformance kit's cases."""

    reason: str
    """Text that the `UnsupportedError` must contain."""
    names: str
    """The operators, and random models such as `views-3`, that are refused, between spaces."""
    schemes: str = ""
    """The schemes in which they are refused, between spaces. By default, all and `float32`."""

    def covers(self, scheme: str, name: str) -> bool:
        """Return whether this refusal is expected for an operator or random model in a scheme."""
        return name in self.names.split() and (not self.schemes or scheme in self.schemes.split())


def assert_listed(errors: Sequence[UnsupportedError], expected: Sequence[Refusal]) -> None:
    """Assert that each error has an expected reason, and that each expected reason occurred."""
    for error in errors:
        if not any(each.reason in str(error) for each in expected):
            raise AssertionError("`refusals` does not list this refusal.") from error
    for each in expected:
        assert any(each.reason in str(error) for error in errors), (
            f"`refusals` expects a refusal that no longer happens: {each.reason!r}."
        )


def assert_declared_by_target(
    errors: Sequence[UnsupportedError], target: str, lowerings: LoweringTable
) -> None:
    """Assert that each error quotes a support rule, or names an operator that the target lacks."""
    entries = [entry for own in lowerings.by_op.values() for entry in own]
    rules = [*lowerings.general_rules, *(rule for entry in entries for rule in entry.rules)]
    reasons = [f"{target} has no `", *(rule.requirement.removesuffix(".") for rule in rules)]
    for error in errors:
        if not any(reason.lower() in str(error).lower() for reason in reasons):
            raise AssertionError(
                "No support rule or missing lowering explains this refusal. State the limit as a "
                "support rule, or list it in `refusals`."
            ) from error
