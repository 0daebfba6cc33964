"""Helpers for testing a backend against PyTorch."""

from lowerdeck.testing.checks import as_module, assert_close, check
from lowerdeck.testing.random_models import random_model

__all__ = ["as_module", "assert_close", "check", "random_model"]
