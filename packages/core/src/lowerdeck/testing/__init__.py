"""The conformance kit, and helpers for testing a backend against PyTorch."""

from lowerdeck.testing.checks import as_module, assert_close, check
from lowerdeck.testing.conformance import Conformance
from lowerdeck.testing.every_pass import check_random_graph
from lowerdeck.testing.random_models import random_model
from lowerdeck.testing.refusals import Refusal

__all__ = [
    "Conformance",
    "Refusal",
    "as_module",
    "assert_close",
    "check",
    "check_random_graph",
    "random_model",
]
